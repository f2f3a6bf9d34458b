package bench.contender;

import bench.servers.Servers;
import bench.shop.Shop;
import bench.shop.Table;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;

/**
 * Where one contender works.
 *
 * @param name its database, and a part of the name of each of its topics and groups
 * @param folder for its settings and logs
 * @param hasView whether the output is the view, or else the projections alone
 */
public record Site(Servers servers, String name, Path folder, boolean hasView) {
    public List<String> sources() {
        return Arrays.stream(Table.values()).map(table -> table.topic(name)).toList();
    }

    public List<String> outputs() {
        return hasView ? List.of(Shop.VIEW) : Arrays.stream(Table.values()).map(table -> table.label).toList();
    }
}
