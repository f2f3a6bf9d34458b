//! Reads a view as an application would: one document by its number, and the marker that says how fresh it is.
//!
//!     cargo run --example read_view customer_view 1

use std::error::Error;

use bson::{Bson, Document, doc};
use mongodb::Client;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [view, id] = arguments.as_slice() else { return Err("usage: read_view VIEW NUMBER".into()) };
    let client = Client::with_uri_str(std::env::var("MONGODB_URL").map_err(|_| "set MONGODB_URL")?).await?;
    let database = client.default_database().ok_or("MONGODB_URL names no database")?;

    let documents = database.collection::<Document>(view);
    let document = documents.find_one(doc! {"_id": id.parse::<i64>()?}).projection(doc! {"_meta": 0}).await?;
    println!("{:#}", Bson::from(document).into_relaxed_extjson());

    // If every replica is killed, nobody updates the marker. So one that claims to be up to date must also be recent.
    let is_recent = doc! {"$expr": {"$gt": ["$freshAsOf", {"$subtract": ["$$NOW", 15_000]}]}};
    let filter = doc! {"_id": view, "$or": [{"upToDate": false}, is_recent]};
    let marker = database.collection::<Document>("_viewkeeper_views").find_one(filter).await?;
    let marker = marker.unwrap_or_default();
    match (marker.get_bool("upToDate"), marker.get_datetime("freshAsOf")) {
        (Ok(true), Ok(time)) => println!("Up to date as of {}", time.try_to_rfc3339_string()?),
        _ => println!("Not up to date: {}", marker.get_str("reason").unwrap_or("the service is not running")),
    }
    Ok(())
}
