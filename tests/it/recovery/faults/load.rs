//! A shop workload that keeps running while a test injects faults, and the final checks of every fault test.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bson::{Document, doc};

use crate::support::{Fixture, Shop, TRANSACTIONS, block_on, eventually, eventually_some, transaction};

const TICK: Duration = Duration::from_millis(100);

pub struct Load {
    pub seed: u64,
    /// As in [`Shop::new`].
    pub size: i64,
    pub changes_per_second: usize,
    /// The load outlasts the faults until it has made this many changes. If the faults outlast them, it goes on at a
    /// third of the rate, and slower still as time passes: a slow machine must not bury itself in backlog.
    pub changes: usize,
    /// Whether the pipeline has a `transactionTopic`. The changes then come in transactions.
    pub is_whole: bool,
}

/// What a fault test runs under, unless it is the soak.
pub fn light(seed: u64) -> Load {
    Load { seed, size: 150, changes_per_second: 150, changes: 2000, is_whole: false }
}

/// Sets its flag when dropped, so that a failing test ends its threads too.
struct Finish<'a>(&'a AtomicBool);

impl Drop for Finish<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl Load {
    /// Runs `faults` under load; holding the shop's lock holds the load. `faults` returns the replicas that are to
    /// finish the work. Then the views must equal the oracle, and no document may ever have moved backwards.
    /// Gives the number of changes made.
    pub fn run<Replicas>(&self, fixture: &Fixture, faults: impl FnOnce(&Mutex<Shop>) -> Replicas) -> usize {
        Shop::install(fixture);
        if self.is_whole {
            let source = format!("sources: [{{name: shop, transactionTopic: {}}}]", fixture.topic(TRANSACTIONS));
            fixture.set_pipeline(&(source + Shop::PIPELINE));
            fixture.create_topics(&[TRANSACTIONS], 1);
        }
        let shop = Mutex::new(Shop::new(self.seed, self.size));
        let (faults_ended, test_ended) = (AtomicBool::new(false), AtomicBool::new(false));
        std::thread::scope(|scope| {
            let finish = Finish(&test_ended);
            let watcher = scope.spawn(|| watch_revisions(fixture, &test_ended));
            let producer = scope.spawn(|| {
                let (mut made, mut number) = (0, 0);
                while !test_ended.load(Ordering::Relaxed)
                    && (made < self.changes || !faults_ended.load(Ordering::Relaxed))
                {
                    let began = Instant::now();
                    let mut shop = shop.lock().unwrap();
                    let slowdown = 1 + 2 * (made / self.changes.max(1));
                    let changes = shop.changes((self.changes_per_second / 10 / slowdown).max(1));
                    made += changes.iter().filter(|record| record.value.is_some()).count();
                    number += 1;
                    fixture.send(if self.is_whole { transaction(number, changes) } else { changes });
                    drop(shop);
                    std::thread::sleep(TICK.saturating_sub(began.elapsed()).max(TICK / 10));
                }
                made
            });
            let _replicas = faults(&shop);
            faults_ended.store(true, Ordering::Relaxed);
            let made = producer.join().unwrap();
            shop.lock().unwrap().assert_converges(fixture);
            drop(finish);
            assert!(watcher.join().unwrap() > 0, "no write was watched");
            made
        })
    }
}

/// Follows every write of a root's row or document, and fails if a revision ever falls. Gives the number it saw.
fn watch_revisions(fixture: &Fixture, ended: &AtomicBool) -> usize {
    let pipeline = [
        doc! {"$match": {"ns.coll": {"$in": ["customer", "customer_view", "product", "product_view"]}}},
        doc! {"$project": {"ns": 1, "documentKey": 1, "fullDocument.revision": 1, "updateDescription": 1}},
    ];
    let (mut latest, mut seen, mut token) = (HashMap::new(), 0, None);
    // An outage breaks the stream, which is then resumed where it was.
    while !ended.load(Ordering::Relaxed) {
        let broken = block_on(async {
            let watch = fixture.mongo.database.watch().pipeline(pipeline.clone()).resume_after(token.clone());
            let mut stream = watch.await?.with_type::<Document>();
            loop {
                let event = stream.next_if_any().await?;
                token = stream.resume_token();
                match event.as_ref().and_then(revision) {
                    Some((document, revision)) => {
                        let before = latest.insert(document.clone(), revision).unwrap_or(0);
                        assert!(before <= revision, "{document} moved back from revision {before} to {revision}");
                        seen += 1;
                    }
                    None if event.is_none() && ended.load(Ordering::Relaxed) => return mongodb::error::Result::Ok(()),
                    None => {}
                }
            }
        });
        if broken.is_err() {
            std::thread::sleep(TICK);
        }
    }
    seen
}

fn revision(event: &Document) -> Option<(String, i64)> {
    let updated = |_| event.get_document("updateDescription")?.get_document("updatedFields");
    let revision = event
        .get_document("fullDocument")
        .or_else(updated)
        .ok()?
        .get("revision")?
        .clone()
        .into_relaxed_extjson()
        .as_i64()?;
    Some((format!("{} {}", event.get("ns")?, event.get("documentKey")?), revision))
}

/// Waits until the views move again, so that the next fault also finds the service at work.
pub fn await_progress(fixture: &Fixture) {
    let newest = || {
        let view = fixture.mongo.collection("customer_view");
        let found = block_on(view.find_one(doc! {}).sort(doc! {"revision": -1}).projection(doc! {"revision": 1}));
        found
            .ok()
            .map(|newest| newest.and_then(|newest| newest.get("revision")?.clone().into_relaxed_extjson().as_i64()))
    };
    let before = eventually_some("MongoDB answers", newest);
    eventually("the views move", || newest().is_some_and(|newest| newest > before));
}
