package bench.shop;

import java.util.ArrayList;
import java.util.EnumMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.stream.Stream;
import org.bson.BsonArray;
import org.bson.BsonDocument;
import org.bson.BsonInt32;

/** The source database, and the oracle: its tables after every change so far, and the plain join over them. */
public final class Shop {
    public static final String VIEW = "customer_view";

    /** Ids count from 1; a deleted row leaves a null. */
    private final Map<Table, List<Row>> tables = new EnumMap<>(Table.class);
    private final List<List<Integer>> ordersOfCustomer = new ArrayList<>();
    private final List<List<Integer>> linesOfOrder = new ArrayList<>();
    private int rev;

    Shop() {
        for (Table table : Table.values()) {
            tables.put(table, new ArrayList<>());
        }
    }

    public int lastId(Table table) {
        return tables.get(table).size();
    }

    /** Null if there is no such row. */
    public Row row(Table table, int id) {
        return id < 1 || id > lastId(table) ? null : tables.get(table).get(id - 1);
    }

    public Stream<Row> rows(Table table) {
        return tables.get(table).stream().filter(Objects::nonNull);
    }

    public BsonDocument document(int customer) {
        BsonArray orders = new BsonArray();
        for (int order : ordersOf(customer).stream().sorted().toList()) {
            BsonArray lines = new BsonArray();
            for (int id : linesOf(order)) {
                Row line = row(Table.ORDER_LINE, id);
                Row product = row(Table.PRODUCT, line.lookup());
                BsonDocument category = row(Table.CATEGORY, product.lookup()).columns();
                lines.add(line.columns().append("product", product.columns().append("category", category)));
            }
            orders.add(row(Table.ORDERS, order).columns().append("lines", lines));
        }
        BsonDocument document = new BsonDocument("_id", new BsonInt32(customer));
        document.putAll(row(Table.CUSTOMER, customer).columns());
        return document.append("orders", orders);
    }

    List<Integer> ordersOf(int customer) {
        return ordersOfCustomer.get(customer - 1);
    }

    /** In the order of their ids, since lines never move. */
    List<Integer> linesOf(int order) {
        return linesOfOrder.get(order - 1);
    }

    Change insert(Table table, int parent, int lookup, int value) {
        Row row = new Row(table, lastId(table) + 1, parent, lookup, value, ++rev);
        tables.get(table).add(row);
        if (table == Table.CUSTOMER) {
            ordersOfCustomer.add(new ArrayList<>(2));
        } else if (table == Table.ORDERS) {
            linesOfOrder.add(new ArrayList<>(3));
            ordersOf(parent).add(row.id());
        } else if (table == Table.ORDER_LINE) {
            linesOf(parent).add(row.id());
        }
        return new Change('c', row);
    }

    Change update(Table table, int id) {
        Row old = row(table, id);
        return replace(new Row(table, id, old.parent(), old.lookup(), old.value() + 1, ++rev));
    }

    Change moveOrder(int id, int customer) {
        Row old = row(Table.ORDERS, id);
        ordersOf(old.parent()).remove(Integer.valueOf(id));
        ordersOf(customer).add(id);
        return replace(new Row(Table.ORDERS, id, customer, 0, old.value(), ++rev));
    }

    Change deleteLine(int id) {
        Row old = tables.get(Table.ORDER_LINE).set(id - 1, null);
        linesOf(old.parent()).remove(Integer.valueOf(id));
        return new Change('d', new Row(Table.ORDER_LINE, id, old.parent(), old.lookup(), old.value(), ++rev));
    }

    private Change replace(Row row) {
        tables.get(row.table()).set(row.id() - 1, row);
        return new Change('u', row);
    }
}
