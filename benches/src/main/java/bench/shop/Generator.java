package bench.shop;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Random;
import java.util.stream.Stream;

/**
 * Fills a shop and changes it. The same seed and calls give the same changes.
 *
 * <p>The wide category is in exactly one document for every ten rows: in the first line of the first order of that many
 * customers. No change deletes such a line, moves its order, or adds another.
 */
public final class Generator {
    public static final int WIDE_CATEGORY = 1;
    private static final int CATEGORIES = 50;

    public final Shop shop = new Shop();
    /** The customers from 1 to this one show the wide category. */
    public final int wideCustomers;
    private final Random random;
    private final int customers;
    private final int products;
    private final int wideProducts;

    public Generator(int rows, long seed) {
        random = new Random(seed);
        customers = rows / 100 * 12;
        products = rows / 100;
        wideProducts = products / 10;
        wideCustomers = rows / 10;
        for (int id = 1; id <= CATEGORIES; id++) {
            shop.insert(Table.CATEGORY, 0, 0, 0);
        }
        for (int id = 1; id <= products; id++) {
            shop.insert(Table.PRODUCT, 0, id <= wideProducts ? WIDE_CATEGORY : between(2, CATEGORIES), value());
        }
        for (int id = 1; id <= customers; id++) {
            shop.insert(Table.CUSTOMER, 0, 0, value());
        }
        // Children get their parents at random, as they do over time, so that a document's rows lie far apart.
        int orders = 2 * customers;
        for (int id = 1; id <= orders; id++) {
            shop.insert(Table.ORDERS, id <= customers ? id : between(1, customers), 0, value());
        }
        for (int id = 1; id <= rows - CATEGORIES - products - customers - orders; id++) {
            int product = id <= wideCustomers ? between(1, wideProducts) : narrowProduct();
            shop.insert(Table.ORDER_LINE, id <= orders ? id : between(1, orders), product, value());
        }
    }

    public List<Change> snapshot() {
        return rows().map(row -> new Change('r', row)).toList();
    }

    /** Updates of different rows, so that no contender gains by folding them and their order does not matter. */
    public List<Change> updates(int count) {
        List<Row> rows = new ArrayList<>(rows().toList());
        Collections.shuffle(rows, random);
        return rows.stream().limit(count).map(row -> shop.update(row.table(), row.id())).toList();
    }

    /** If skewed, nine changes in ten go to one customer in a hundred. */
    public List<Change> mixed(int count, boolean skewed) {
        return Stream.generate(() -> next(skewed)).limit(count).toList();
    }

    public Change renameWideCategory() {
        return shop.update(Table.CATEGORY, WIDE_CATEGORY);
    }

    public Change next(boolean skewed) {
        int customer = skewed && random.nextInt(10) > 0 ? 100 * between(1, customers / 100) : between(1, customers);
        int kind = random.nextInt(1000);
        if (kind < 2) {
            return shop.update(Table.PRODUCT, narrowProduct());
        } else if (kind < 150) {
            return shop.update(Table.CUSTOMER, customer);
        } else if (kind < 220 || shop.ordersOf(customer).isEmpty()) {
            return shop.insert(Table.ORDERS, customer, 0, value());
        }
        int order = pick(shop.ordersOf(customer));
        if (kind < 240 && order > wideCustomers) {
            return shop.moveOrder(order, between(1, customers));
        } else if (kind < 450) {
            return shop.update(Table.ORDERS, order);
        } else if (kind < 620 || shop.linesOf(order).isEmpty()) {
            return shop.insert(Table.ORDER_LINE, order, narrowProduct(), value());
        }
        int line = pick(shop.linesOf(order));
        return kind < 720 && line > wideCustomers ? shop.deleteLine(line) : shop.update(Table.ORDER_LINE, line);
    }

    /** Whole transactions, until they hold at least this many changes. */
    public List<Transaction> transactions(int changes) {
        List<Transaction> transactions = new ArrayList<>();
        for (int count = 0; count < changes; ) {
            Transaction next = nextTransaction();
            transactions.add(next);
            count += next.changes().size();
        }
        return transactions;
    }

    public Transaction nextTransaction() {
        int customer = between(1, customers);
        int kind = random.nextInt(1000);
        if (kind < 6) {
            return new Transaction(List.of(shop.update(Table.PRODUCT, narrowProduct())));
        } else if (kind < 350 || shop.ordersOf(customer).isEmpty()) {
            return placeOrder(customer);
        }
        int order = pick(shop.ordersOf(customer));
        if (kind < 400 && order > wideCustomers) {
            int other = between(1, customers);
            return new Transaction(List.of(shop.moveOrder(order, other), shop.update(Table.CUSTOMER, customer), shop.update(Table.CUSTOMER, other)));
        } else if (kind < 650 || shop.linesOf(order).isEmpty()) {
            return new Transaction(List.of(shop.update(Table.ORDERS, order), shop.update(Table.CUSTOMER, customer)));
        }
        int line = pick(shop.linesOf(order));
        Change amendment = kind < 850 && line > wideCustomers ? shop.deleteLine(line) : shop.update(Table.ORDER_LINE, line);
        return new Transaction(List.of(amendment, shop.update(Table.ORDERS, order), shop.update(Table.CUSTOMER, customer)));
    }

    private Transaction placeOrder(int customer) {
        Change order = shop.insert(Table.ORDERS, customer, 0, value());
        List<Change> changes = new ArrayList<>(List.of(order));
        for (int lines = between(1, 4); lines > 0; lines--) {
            changes.add(shop.insert(Table.ORDER_LINE, order.row().id(), narrowProduct(), value()));
        }
        changes.add(shop.update(Table.CUSTOMER, customer));
        return new Transaction(changes);
    }

    private Stream<Row> rows() {
        return Arrays.stream(Table.values()).flatMap(shop::rows);
    }

    private int narrowProduct() {
        return between(wideProducts + 1, products);
    }

    private int value() {
        return random.nextInt(10_000);
    }

    private int pick(List<Integer> ids) {
        return ids.get(random.nextInt(ids.size()));
    }

    private int between(int first, int last) {
        return first + random.nextInt(last - first + 1);
    }
}
