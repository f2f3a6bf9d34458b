//! The status page of a running service, in a real browser.

mod browser;

use axum::Router;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde_json::json;

use crate::commands::wait::{SHOP, transaction, with_transactions};
use crate::support::{
    Fixture, Record, block_on, eventually, eventually_equal, eventually_some, item, read_events, repository, snapshot,
};
use browser::Browser;

const MARKUP: &str = "<img src=x onerror=alert(1)>";

/// A reverse proxy that serves a replica under a prefix, and nothing elsewhere. Gives the prefix's URL.
fn behind_prefix(port: u16) -> String {
    let forward = move |request: Request| async move {
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let Ok(answer) = client.get(format!("http://127.0.0.1:{port}{}", request.uri())).send().await else {
            return StatusCode::BAD_GATEWAY.into_response();
        };
        (answer.status(), answer.headers().clone(), answer.bytes().await.unwrap_or_default()).into_response()
    };
    let routes = Router::new().nest_service("/team/shop", axum::routing::get(forward));
    block_on(async {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/team/shop", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, routes).into_future());
        url
    })
}

#[test]
fn the_page_follows_the_pipeline_behind_a_prefix() {
    let fixture = Fixture::new("page").pausing();
    let shop = std::fs::read_to_string(repository("examples/shop/pipeline.yaml")).unwrap();
    fixture.set_pipeline(&shop.replace("{price: decimal}", &format!("{{price: decimal, {MARKUP:?}: int}}")));
    let topics = ["customer", "orders", "order_line", "product"].map(|table| format!("shop.public.{table}"));
    fixture.create_topics(&topics.each_ref().map(String::as_str), 1);
    fixture.send(read_events(&repository("examples/shop/events.jsonl")));
    let replica = fixture.start();
    replica.await_ready();

    let mut browser = Browser::start();
    browser.open(&behind_prefix(replica.port));
    eventually_equal("the verdict", json!(["Up to date"]), || browser.texts("#verdict"));
    let running = topics.each_ref().map(|topic| format!("{} running lag 0 · 1 partition", fixture.topic(topic)));
    eventually_equal("the topics", running.to_vec(), || browser.texts("#topics .node"));
    assert_eq!(browser.texts("#projections .title"), ["customer", "orders", "order_line", "product"]);
    assert!(browser.texts("#views .facts")[0].starts_with("fresh as of "));
    assert_eq!(browser.evaluate("document.querySelectorAll('#edges path').length"), 8);

    // A rebuild of a paused view stays where it is.
    for command in ["pause", "rebuild"] {
        fixture.cli(&[command, "--view", "customer_view"]).success();
    }
    let progress = eventually_some("the status has the rebuild", || {
        Some(replica.status()["views"][0]["progress"].take()).filter(|progress| !progress.is_null())
    });
    let percent = (progress["ratio"].as_f64().unwrap() * 100.0).floor();
    let shown = format!("{} · {percent}%", progress["phase"].as_str().unwrap());
    eventually(&shown, || browser.texts("#views progress + .facts").iter().any(|text| text.starts_with(&shown)));
    assert_eq!(browser.texts("#views .title"), ["customer_view paused"]);
    fixture.cli(&["resume", "--view", "customer_view"]).success();
    eventually_equal("the verdict", json!(["Up to date"]), || browser.texts("#verdict"));

    // Half a snapshot, and then its end.
    let rows = snapshot(1, [71, 72].map(|id| Record::row(&topics[1], json!({"id": id}))));
    fixture.send([rows[0].clone().source(json!({"table": "archive"}))]);
    fixture.send([rows[0].clone().source(json!({"table": "archive", "snapshot": "true"}))]);
    eventually_equal("the verdict", json!(["Incomplete"]), || browser.texts("#verdict"));
    assert_eq!(browser.texts("#projections .node.slow .title"), ["orders incomplete"]);
    let notices = browser.texts("#notices .notice");
    assert!(notices.len() == 2 && notices[0].contains("FD_RTVU_E2009"), "{notices:?}");
    // No row has the column that looks like markup yet.
    assert!(["Warning: FD_RTVU_W5001", MARKUP].iter().all(|text| notices[1].contains(text)), "{notices:?}");
    fixture.send([rows[1].clone().source(json!({"table": "archive"}))]);
    eventually_equal("the verdict", json!(["Up to date"]), || browser.texts("#verdict"));

    // With no reload: a halt whose message names a column that looks like markup.
    let product = |id: i64| Record::row(&topics[3], json!({"id": id, MARKUP: "not a number"}));
    fixture.send([product(98), product(99)]);
    let halted = format!("{} halted lag 2 · 1 partition", fixture.topic(&topics[3]));
    eventually_equal("the topic", vec![halted], || browser.texts("#topics .node.bad"));
    eventually_equal("the view", json!(["customer_view stale"]), || browser.texts("#views .title"));
    assert_eq!(browser.texts("#verdict"), ["Halted"]);
    let notices = browser.texts("#notices .notice");
    assert!(notices.len() == 2 && ["FD_RTVU_E5007", MARKUP, "--record"].iter().all(|text| notices[0].contains(text)));
    assert_eq!(browser.evaluate("document.images.length"), 0);
    assert_eq!(browser.evaluate("document.querySelectorAll('#edges .bad').length"), 2);
    assert_eq!(browser.complaints.first(), None);

    // The policy is in force: no markup from strings, and no style but the page's own.
    let inject = "try { document.body.innerHTML = '<b>' } catch (error) { error.name }";
    assert_eq!(browser.evaluate(inject), "TypeError");
    let restyle = "document.body.setAttribute('style', 'margin: 9px'); getComputedStyle(document.body).margin";
    assert_eq!(browser.evaluate(restyle), "0px");

    // Directly, as through a forwarded port. What is on the page must not pass for current once the service is gone.
    browser.open(&format!("http://127.0.0.1:{}/", replica.port));
    eventually("the page is drawn again", || {
        browser.evaluate("location.pathname") == "/" && browser.texts("#verdict") == ["Halted"]
    });
    replica.stop();
    eventually_equal("the verdict", json!(["No answer"]), || browser.texts("#verdict"));
    assert!(browser.texts("#silence")[0].contains("What follows is from"));
}

#[test]
fn the_page_shows_a_transaction_topic_and_the_last_transaction() {
    let fixture = with_transactions("page-tx", SHOP);
    fixture.send(transaction("shop", 1, 845, item(1)));
    let (replica, mut browser) = (fixture.start(), Browser::start());
    replica.await_ready();
    browser.open(&format!("http://127.0.0.1:{}/", replica.port));
    let last = "last transaction of shop: 845:101".to_owned();
    eventually(&last, || browser.texts("#views .facts").contains(&last));

    fixture.send([Record::raw("shop", "{}", "no boundary")]);
    let halted = format!("{} halted transactions of shop · lag 1 · 1 partition", fixture.topic("shop"));
    eventually_equal("the topic", vec![halted], || browser.texts("#topics .node.bad"));
    assert_eq!(browser.texts("#verdict"), ["Halted"]);
    assert_eq!(browser.complaints.first(), None);
}
