//! Faults under load, on real servers. Each test ends by comparing every projection and view with the source's data.

mod load;

use std::time::{Duration, Instant};

use bson::doc;

use crate::support::{
    Fixture, ITEMS, KafkaServer, MongoSet, Mongod, Replica, eventually, eventually_some, items, relaxed,
};
use load::{Load, await_progress, light};

/// The group notices a dead replica quickly, and a batch is small enough for a kill to fall between many.
fn impatient(mut fixture: Fixture) -> Fixture {
    fixture.set_env("KAFKA_SESSION_TIMEOUT_MS", "2000");
    fixture.set_env("BATCH_MAX_RECORDS", "500");
    fixture
}

fn start(fixture: &Fixture, count: usize) -> Vec<Replica> {
    let replicas = (0..count).map(|_| fixture.start()).collect();
    await_progress(fixture);
    replicas
}

fn applied(replica: &Replica) -> f64 {
    replica.metrics().sum("viewkeeper_records_applied_total", &[]).unwrap_or(0.0)
}

/// Takes out a replica that is applying records right now, after a random moment.
fn pick_busy(replicas: &mut Vec<Replica>, random: &mut fastrand::Rng) -> Replica {
    random.shuffle(replicas);
    let before: Vec<_> = replicas.iter().map(applied).collect();
    let busy = eventually_some("a replica applies records", || {
        (0..replicas.len()).find(|&at| applied(&replicas[at]) > before[at])
    });
    std::thread::sleep(Duration::from_millis(random.u64(..200)));
    replicas.remove(busy)
}

fn kill_one(fixture: &Fixture, replicas: &mut Vec<Replica>, random: &mut fastrand::Rng) {
    pick_busy(replicas, random).kill();
    replicas.push(fixture.start());
}

/// Freezes a replica until the group has given its partitions away and their new owners have written.
fn freeze_one(fixture: &Fixture, replicas: &mut Vec<Replica>, random: &mut fastrand::Rng) {
    fixture.await_members(replicas.len());
    let frozen = pick_busy(replicas, random);
    frozen.signal("STOP");
    fixture.await_members(replicas.len());
    await_progress(fixture);
    frozen.signal("CONT");
    replicas.push(frozen);
    fixture.await_members(replicas.len());
}

#[test]
fn kill_9_again_and_again() {
    let fixture = impatient(Fixture::new("kills"));
    light(10).run(&fixture, |_| {
        let (mut replicas, mut random) = (start(&fixture, 2), fastrand::Rng::with_seed(10));
        (0..8).for_each(|_| kill_one(&fixture, &mut replicas, &mut random));
        replicas
    });
}

#[test]
fn a_sole_owner_is_killed_and_is_joined_by_a_replica_that_is_killed() {
    let fixture = impatient(Fixture::new("sole-kills"));
    light(20).run(&fixture, |_| {
        let (mut replicas, mut random) = (start(&fixture, 1), fastrand::Rng::with_seed(20));
        for _ in 0..3 {
            replicas[0].await_metric("viewkeeper_sole_owner", &[], 1.0);
            await_progress(&fixture);
            kill_one(&fixture, &mut replicas, &mut random);
            replicas[0].await_metric_above("viewkeeper_batch_duration_seconds_count", &[("stage", "step")], 0.0);
            replicas.push(fixture.start());
            fixture.await_members(2);
            pick_busy(&mut replicas, &mut random).kill();
        }
        replicas
    });
}

#[test]
fn a_standby_takes_over_after_a_kill_a_freeze_and_a_stop() {
    let mut fixture = impatient(Fixture::new("standby"));
    fixture.set_env("REPLICA_MODE", "standby");
    light(21).run(&fixture, |_| {
        let (mut replicas, mut random) = (start(&fixture, 1), fastrand::Rng::with_seed(21));
        replicas.push(fixture.start());
        fixture.await_members(2);
        await_progress(&fixture);
        replicas[1].await_ready();
        assert_eq!(applied(&replicas[1]), 0.0);
        replicas[0].await_metric("viewkeeper_sole_owner", &[], 1.0);

        kill_one(&fixture, &mut replicas, &mut random);
        freeze_one(&fixture, &mut replicas, &mut random);
        pick_busy(&mut replicas, &mut random).stop();
        replicas[0].await_metric("viewkeeper_sole_owner", &[], 1.0);
        replicas
    });
    assert!(fixture.committed("customer", 0) > Some(0));
}

#[test]
fn a_standby_gives_way_to_a_shared_replica_and_leaves_the_group_when_it_stops() {
    let mut fixture = Fixture::new("modes").with_items(1);
    // Longer than a test's patience, so that only leaving the group takes a member out of it.
    fixture.set_env("KAFKA_SESSION_TIMEOUT_MS", "290000");
    fixture.set_env("REPLICA_MODE", "standby");
    let active = fixture.start();
    active.await_metric("viewkeeper_sole_owner", &[], 1.0);
    let waiting = fixture.start();
    fixture.await_members(2);
    waiting.stop();
    fixture.await_members(1);

    fixture.set_env("REPLICA_MODE", "shared");
    let shared = fixture.start();
    active.await_metric("viewkeeper_sole_owner", &[], 0.0);
    fixture.send(items([1]));
    shared.await_metric("viewkeeper_records_applied_total", &[("topic", &fixture.topic("item"))], 1.0);
    let last_role = || active.log_text().lines().rfind(|line| line.contains("the active one")).unwrap().to_owned();
    eventually("the standby says that it has given way", || last_role().contains("no longer"));
    shared.stop();
    fixture.send(items([2]));
    fixture.await_ids("item_view", [1, 2]);
    eventually("the standby says that it is back", || last_role().contains("is now"));
}

#[test]
fn a_view_may_be_named_standby() {
    let mut fixture = Fixture::new("namesake").with_items(1);
    fixture.set_pipeline(&ITEMS.replace("item_view", "standby"));
    fixture.set_env("REPLICA_MODE", "standby");
    let active = fixture.start();
    active.await_metric("viewkeeper_sole_owner", &[], 1.0);
    let waiting = fixture.start();
    fixture.await_members(2);
    fixture.send(items([1]));
    fixture.await_fresh(&["standby"]);
    assert!(!waiting.log_text().contains("now the active one"), "{}", waiting.log_text());
    active.await_metric("viewkeeper_sole_owner", &[], 1.0);
}

#[test]
fn a_replica_frozen_past_its_session_wakes_up() {
    let fixture = impatient(Fixture::new("frozen"));
    light(11).run(&fixture, |_| {
        let (mut replicas, mut random) = (start(&fixture, 2), fastrand::Rng::with_seed(11));
        (0..3).for_each(|_| freeze_one(&fixture, &mut replicas, &mut random));
        replicas
    });
}

#[test]
fn replicas_join_and_leave() {
    let fixture = Fixture::new("scaling");
    light(12).run(&fixture, |_| {
        let mut replicas = start(&fixture, 1);
        for count in [3, 2, 4, 1] {
            replicas.drain(..replicas.len().saturating_sub(count)).for_each(Replica::stop);
            replicas.resize_with(count, || fixture.start());
            fixture.await_members(count);
            await_progress(&fixture);
        }
        replicas
    });
}

#[test]
fn the_broker_restarts() {
    let mut kafka = KafkaServer::running();
    let fixture = Fixture::on("broker", Some(&kafka.brokers()), None);
    light(13).run(&fixture, |_| {
        let replicas = start(&fixture, 2);
        for end in [KafkaServer::stop, KafkaServer::kill] {
            end(&mut kafka);
            kafka.start();
            await_progress(&fixture);
        }
        replicas
    });
}

#[test]
fn leaders_move_between_two_brokers() {
    let [first, mut second] = KafkaServer::pair();
    let fixture = Fixture::on("leaders", Some(&first.brokers()), None);
    let topics = [fixture.topic("customer"), fixture.trigger_topic("customer_view")];
    let led_by_second = || topics.each_ref().map(|topic| fixture.kafka.led_by(2, topic));
    light(20).run(&fixture, |_| {
        let replicas = start(&fixture, 2);
        for end in [KafkaServer::stop, KafkaServer::kill] {
            eventually("the second broker leads in both stages", || !led_by_second().contains(&0));
            await_progress(&fixture);
            end(&mut second);
            eventually("the first broker leads alone", || led_by_second() == [0, 0]);
            fixture.await_fresh(&["customer_view"]);
            second.start();
        }
        replicas
    });
}

#[test]
fn mongodb_restarts() {
    let mut set = MongoSet::running(1);
    let fixture = Fixture::on("mongodb", None, Some(&set.url()));
    light(14).run(&fixture, |_| {
        let replicas = start(&fixture, 2);
        for end in [Mongod::stop, Mongod::kill] {
            end(&mut set.members[0]);
            set.members[0].start();
            await_progress(&fixture);
        }
        replicas
    });
}

#[test]
fn the_primary_of_three_steps_down_and_then_dies() {
    let mut set = MongoSet::running(3);
    let fixture = Fixture::on("election", None, Some(&set.url()));
    light(15).run(&fixture, |_| {
        let replicas = start(&fixture, 2);
        set.step_down();
        await_progress(&fixture);
        let primary = set.primary();
        set.members[primary].kill();
        await_progress(&fixture);
        replicas
    });
}

#[test]
fn commits_end_with_an_unknown_result() {
    let set = MongoSet::running(1);
    let fixture = Fixture::on("unknown", None, Some(&set.url()));
    let admin = set.direct(0);
    // The first commits land and report a failure; the second never arrive; the third are answered by an error.
    let failures = [
        doc! {"writeConcernError": {"code": 64, "errmsg": "waiting for replication timed out", "errInfo": {"wtimeout": true}}},
        doc! {"closeConnection": true},
        doc! {"errorCode": 50},
    ];
    light(16).run(&fixture, |_| {
        let replicas = start(&fixture, 2);
        for mut failure in failures {
            failure.insert("failCommands", ["commitTransaction"]);
            let fail =
                doc! {"configureFailPoint": "failCommand", "mode": {"activationProbability": 0.5}, "data": failure};
            // Each call tells how often the fail point has fired.
            let fired = || relaxed(admin.admin_command(fail.clone()))["count"].as_i64().unwrap();
            let before = fired();
            eventually("commits have failed", || fired() >= before + 10);
        }
        admin.admin_command(doc! {"configureFailPoint": "failCommand", "mode": "off"});
        replicas
    });
}

#[test]
fn unread_records_are_deleted() {
    let fixture = Fixture::new("deleted").pausing();
    let topic = fixture.topic("orders");
    light(17).run(&fixture, |shop| {
        let replicas = start(&fixture, 2);
        fixture.cli(&["pause", "--topic", &topic]).success();
        // More than a consumer could have fetched before it learnt of the pause.
        let lag = || fixture.topic_status(&topic)["partitions"][0]["lag"].as_i64();
        eventually("records wait", || lag() > Some(40));
        fixture.kafka.delete_records(&topic, 0, fixture.kafka.end_offset(&topic, 0));
        fixture.cli(&["resume", "--topic", &topic]).success();
        fixture.await_halt(&topic, "FD_RTVU_E2003");

        let shop = shop.lock().unwrap();
        fixture.send(shop.reload("orders"));
        drop(shop);
        fixture.cli(&["offsets", "reset", "--topic", &topic, "--to-earliest", "--execute"]).success();
        replicas
    });
}

#[test]
fn a_topic_is_recreated() {
    let fixture = Fixture::new("recreate").pausing();
    let topic = fixture.topic("customer");
    light(18).run(&fixture, |shop| {
        let replicas = start(&fixture, 2);
        let shop = shop.lock().unwrap();
        fixture.kafka.delete_topic(&topic);
        fixture.create_topics(&["customer"], 2);
        fixture.send(shop.reload("customer"));
        drop(shop);
        fixture.await_halt(&topic, "FD_RTVU_E2004");
        fixture.cli(&["offsets", "reset", "--topic", &topic, "--to-earliest", "--execute"]).success();
        await_progress(&fixture);
        replicas
    });
}

#[test]
fn a_trigger_topic_is_deleted() {
    let fixture = Fixture::new("untriggered");
    light(19).run(&fixture, |_| {
        let replicas = start(&fixture, 2);
        fixture.kafka.delete_topic(&fixture.trigger_topic("customer_view"));
        eventually("the loss is noticed", || {
            replicas.iter().any(|replica| !replica.logged("FD_RTVU_E3002").is_empty())
        });
        await_progress(&fixture);
        replicas
    });
}

#[test]
#[ignore = "long: make soak"]
fn soak() {
    let setting =
        |name, default| std::env::var(name).map_or(default, |text: String| text.parse::<usize>().expect(name));
    let (faults, seed) = (setting("SOAK_FAULTS", 1_000), setting("SOAK_SEED", 1) as u64);
    let (changes, is_whole) = (setting("SOAK_CHANGES", 1_000_000), setting("SOAK_TRANSACTIONS", 1) == 1);
    // One replica does all the work of whole transactions, and three faults in four stop it for seconds.
    let changes_per_second = if is_whole { 400 } else { 1500 };
    let load = Load { seed, size: 5000, changes_per_second, changes, is_whole };
    let mut kafka = KafkaServer::running();
    let mut set = MongoSet::running(3);
    let fixture = impatient(Fixture::on("soak", Some(&kafka.brokers()), Some(&set.url())));
    let (began, mut others) = (Instant::now(), [0; 5]);

    let changes = load.run(&fixture, |_| {
        let (mut replicas, mut random) = (start(&fixture, 3), fastrand::Rng::with_seed(seed));
        for fault in 1..=faults {
            if fault % 4 != 0 {
                kill_one(&fixture, &mut replicas, &mut random);
                continue;
            }
            let other = (fault / 4 - 1) % others.len();
            others[other] += 1;
            match other {
                0 => freeze_one(&fixture, &mut replicas, &mut random),
                1 => {
                    pick_busy(&mut replicas, &mut random).stop();
                    replicas.push(fixture.start());
                }
                2 => {
                    kafka.kill();
                    kafka.start();
                }
                3 => set.step_down(),
                _ => {
                    set.members[0].kill();
                    set.members[0].start();
                }
            }
            await_progress(&fixture);
            let lag = replicas[0].metrics().sum("viewkeeper_consumer_lag", &[]).unwrap_or(0.0);
            println!("{fault} faults after {:.0?}; the lag is {lag}", began.elapsed());
        }
        replicas
    });
    let ([freezes, stops, brokers, step_downs, mongods], kills) = (others, faults - faults / 4);
    println!(
        "Seed {seed}: {changes} changes, {kills} kills, {freezes} freezes, {stops} clean stops, {brokers} broker kills, \
         {step_downs} step-downs and {mongods} MongoDB kills in {:.0?}. Every row and document equals the oracle, \
         and none moved backwards.",
        began.elapsed()
    );
}
