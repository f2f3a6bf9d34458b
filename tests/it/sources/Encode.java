import java.io.BufferedReader;
import java.io.ByteArrayOutputStream;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.Base64;
import org.apache.avro.Schema;
import org.apache.avro.generic.GenericDatumReader;
import org.apache.avro.generic.GenericDatumWriter;
import org.apache.avro.io.DecoderFactory;
import org.apache.avro.io.EncoderFactory;

/**
 * Writes Avro as the Java library does. Each input line holds, with tabs between them, any referenced schemas, a
 * schema, and a datum in Avro's JSON encoding. Each output line is that datum's binary encoding, in base64.
 */
class Encode {
    public static void main(String[] arguments) throws Exception {
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line; (line = input.readLine()) != null; ) {
            String[] parts = line.split("\t");
            var parser = new Schema.Parser();
            Schema schema = null;
            for (int i = 0; i < parts.length - 1; i++) {
                schema = parser.parse(parts[i]);
            }
            var json = DecoderFactory.get().jsonDecoder(schema, parts[parts.length - 1]);
            Object datum = new GenericDatumReader<>(schema).read(null, json);
            var bytes = new ByteArrayOutputStream();
            new GenericDatumWriter<>(schema).write(datum, EncoderFactory.get().directBinaryEncoder(bytes, null));
            System.out.println(Base64.getEncoder().encodeToString(bytes.toByteArray()));
        }
    }
}
