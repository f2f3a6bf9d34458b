package bench.shop;

import java.util.Locale;

/** The source tables, lookups first, which is the order of the snapshot. */
public enum Table {
    CATEGORY, PRODUCT, CUSTOMER, ORDERS, ORDER_LINE;

    /** The name of the table, and of its projection. */
    public final String label = name().toLowerCase(Locale.ROOT);

    public String topic(String prefix) {
        return prefix + ".public." + label;
    }
}
