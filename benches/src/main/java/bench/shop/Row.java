package bench.shop;

import org.bson.BsonDocument;
import org.bson.BsonInt32;
import org.bson.BsonString;

/**
 * One version of a row, kept small so that the oracle can hold millions.
 *
 * @param parent the customer of an order, or the order of a line
 * @param lookup the product of a line, or the category of a product
 * @param value what an update changes: points, status, quantity, price or a name's suffix
 * @param rev the number of the change that wrote this version. It is a column, so a document shows which changes it holds
 */
public record Row(Table table, int id, int parent, int lookup, int value, int rev) {
    private static final String[] CITIES = {"Milan", "Lisbon", "Rotterdam", "Gdansk", "Lyon", "Valencia", "Turku"};
    private static final String[] STATUSES = {"placed", "paid", "packed", "shipped", "delivered"};

    public BsonDocument columns() {
        BsonDocument row = new BsonDocument("id", new BsonInt32(id));
        BsonDocument filled = switch (table) {
            case CATEGORY -> row.append("name", new BsonString("Category " + id + "." + value));
            case PRODUCT -> row.append("category_id", new BsonInt32(lookup))
                    .append("name", new BsonString("Product number " + id))
                    .append("price_cents", new BsonInt32(100 + value));
            case CUSTOMER -> row.append("name", new BsonString("Customer " + id))
                    .append("email", new BsonString("customer" + id + "@example.com"))
                    .append("city", new BsonString(CITIES[id % CITIES.length]))
                    .append("points", new BsonInt32(value));
            case ORDERS -> row.append("customer_id", new BsonInt32(parent))
                    .append("reference", new BsonString("ORD-" + (10_000_000 + id)))
                    .append("status", new BsonString(STATUSES[value % STATUSES.length]));
            case ORDER_LINE -> row.append("order_id", new BsonInt32(parent))
                    .append("product_id", new BsonInt32(lookup))
                    .append("quantity", new BsonInt32(1 + value % 20));
        };
        return filled.append("rev", new BsonInt32(rev));
    }
}
