package bench.streams;

import java.util.Map;
import org.apache.kafka.streams.state.RocksDBConfigSetter;
import org.rocksdb.BlockBasedTableConfig;
import org.rocksdb.Cache;
import org.rocksdb.LRUCache;
import org.rocksdb.Options;
import org.rocksdb.RocksDB;
import org.rocksdb.WriteBufferManager;

/** One block cache and one budget of write buffers for all stores, where each would otherwise have its own. */
public final class SharedMemory implements RocksDBConfigSetter {
    static {
        // Kafka Streams loads this class before it has opened a store.
        RocksDB.loadLibrary();
    }

    private static final Cache CACHE = new LRUCache(768L << 20);
    private static final WriteBufferManager WRITE_BUFFERS = new WriteBufferManager(384L << 20, CACHE);

    @Override
    public void setConfig(String store, Options options, Map<String, Object> settings) {
        BlockBasedTableConfig tables = (BlockBasedTableConfig) options.tableFormatConfig();
        options.setTableFormatConfig(tables.setBlockCache(CACHE));
        options.setWriteBufferManager(WRITE_BUFFERS);
    }

    @Override
    public void close(String store, Options options) {
        // What was set here is shared, and lives as long as the process.
    }
}
