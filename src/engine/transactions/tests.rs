use std::collections::VecDeque;

use super::*;

const SECOND: i64 = 1_000;

fn position(number: i64, ordinal: i64) -> Source {
    let (commit, time) = (Some(number * 100), Some(number * SECOND * 1_000));
    Source { position: Some(number * 100 + ordinal), commit, time, ..Source::default() }
}

fn event(number: i64, ordinal: i64) -> Membership {
    let (id, table) = (number.to_string(), "shop.public.item".to_owned());
    Membership::Event { id, table, ordinal, source: position(number, ordinal) }
}

fn begin(number: i64) -> Boundary {
    Boundary { id: format!("{number}:1"), time: Some(number * SECOND), counts: None }
}

fn end(number: i64, count: i64) -> Boundary {
    let counts = Some(vec![("public.item".to_owned(), count), ("public.unread".to_owned(), 9)]);
    Boundary { id: format!("{number}:{}", number * 100 + 100), counts, ..begin(number) }
}

/// Records, each with its time in Kafka.
#[derive(Default)]
struct Topics {
    log: VecDeque<(i64, Boundary)>,
    partitions: [VecDeque<(i64, Membership)>; 2],
    offset: i64,
    now: i64,
    has_hidden: bool,
    sequencer: Sequencer,
}

impl Topics {
    fn send(&mut self, log: impl IntoIterator<Item = Boundary>, partitions: [&[Membership]; 2]) -> &mut Self {
        self.now += 10 * SECOND;
        self.log.extend(log.into_iter().map(|boundary| (self.now, boundary)));
        for (own, records) in self.partitions.iter_mut().zip(partitions) {
            own.extend(records.iter().map(|record| (self.now, record.clone())));
        }
        self
    }

    /// The partitions of the records taken, with `|` wherever a commit may end after one, and what is lacking.
    fn run(&mut self) -> (String, Option<Lack>) {
        self.sequencer.tables.learn(0, "shop.public.item");
        let mut taken = String::new();
        loop {
            let boundary = self.log.front().cloned();
            let boundary = boundary.map_or(Head::Empty, |(time, it)| Head::Record {
                offset: self.offset,
                time,
                content: Some(it),
            });
            let changes = self.partitions.each_ref().map(|records| {
                records.front().cloned().map_or(Head::Empty, |(time, content)| Head::Record {
                    offset: 0,
                    time,
                    content,
                })
            });
            let (boundary, changes, unlabelled_until) = (&boundary, &changes[..], &[0, 0][..]);
            let heads = Heads {
                boundary,
                changes,
                unlabelled_until,
                has_all_unlabelled: !self.has_hidden,
                excused_below: 0,
                may_realign: false,
                is_quiet: false,
                is_overdue: true,
            };
            match self.sequencer.next(&heads) {
                Next::Wait(lack) => return (taken, lack),
                Next::Again => {}
                Next::Boundary => self.offset += i64::from(self.log.pop_front().is_some()),
                Next::Change(index) => taken += &self.partitions[index].pop_front().map(|_| index).unwrap().to_string(),
            }
            if self.sequencer.sequence.is_between_transactions() && taken.ends_with(char::is_numeric) {
                taken.push('|');
            }
        }
    }

    /// As after a take-over, which keeps only what is stored.
    fn restart(&mut self) {
        self.sequencer = Sequencer { sequence: self.sequencer.sequence.clone(), ..Sequencer::default() };
    }
}

#[test]
fn events_are_taken_by_ordinal_and_a_repeat_does_not_stand_in_for_a_missing_one() {
    let mut topics = Topics::default();
    topics.send([begin(1), end(1, 3)], [&[event(1, 2), event(1, 2)], &[event(1, 1)]]);
    let lack = Lack::Events { id: "1".into(), table: "public.item".into(), taken: 2, count: 3 };
    assert_eq!(topics.run(), ("100".into(), Some(lack)));
    assert_eq!(topics.send([begin(2), end(2, 1)], [&[event(2, 1)], &[event(1, 3)]]).run(), ("1|0|".into(), None));
}

#[test]
fn an_event_behind_later_ones_is_found_and_the_missing_ones_are_counted() {
    let mut topics = Topics::default();
    topics.send([begin(1), end(1, 6)], [&[event(1, 5), event(1, 3), event(1, 5)], &[event(1, 2), event(1, 6)]]);
    assert!(matches!(topics.run().1, Some(Lack::Events { taken: 4, count: 6, .. })));
    assert_eq!(topics.send([], [&[event(1, 4)], &[event(1, 1)]]).run(), ("10|".into(), None));
}

#[test]
fn a_transaction_without_its_end_is_not_overtaken() {
    let mut topics = Topics::default();
    topics.send([begin(1), begin(2), end(2, 1)], [&[event(1, 1)], &[event(2, 1)]]);
    assert_eq!(
        topics.run(),
        (String::new(), Some(Lack::End { id: "1".into(), table: Some("shop.public.item".into()) }))
    );
}

#[test]
fn a_connector_that_resumes_in_the_middle_and_counts_afresh_is_waited_for() {
    let mut topics = Topics::default();
    topics.send([begin(1)], [&[event(1, 1), event(1, 2)], &[]]).run();
    let (taken, lack) = topics.send([begin(1), end(1, 1)], [&[], &[]]).run();
    assert!(taken == "00" && matches!(lack, Some(Lack::Events { taken: 0, count: 1, .. })), "{taken} {lack:?}");
    assert_eq!(topics.send([], [&[], &[event(1, 1)]]).run(), ("1|".into(), None));
}

#[test]
fn a_connector_that_restarts_before_a_transaction_counts_it_as_before() {
    let mut topics = Topics::default();
    topics.send([begin(1), end(1, 1), begin(2)], [&[event(1, 1), event(2, 1), event(3, 1)], &[]]).run();
    topics.restart();
    let log = [begin(1), end(1, 1), begin(2), end(2, 2), begin(3), end(3, 1)];
    let again = topics.send(log, [&[event(1, 1), event(2, 1), event(3, 1)], &[event(2, 2)]]);
    assert_eq!(again.run(), ("01|0000|".into(), None));
}

#[test]
fn each_connectors_repeated_ends_are_recognised_after_a_take_over() {
    let ids = [
        ["7:900", "5:1000"],
        ["3e11fa47-71ca-11e1-9e33-c80aa9429562:9", "3e11fa47-71ca-11e1-9e33-c80aa9429562:10"],
        ["file=mysql-bin.000003,pos=900", "file=mysql-bin.000003,pos=1000"],
        ["00000025:00000d08:0025", "00000025:00000d98:0002"],
        ["0b001500d3020000", "05001d00c1020000"],
    ];
    for [first, second] in ids {
        let named = |id: &str, boundary| Boundary { id: id.to_owned(), ..boundary };
        let mut topics = Topics::default();
        let both = [named(first, begin(1)), named(first, end(1, 0)), named(second, begin(2)), named(second, end(2, 0))];
        topics.send(both, [&[], &[]]).run();
        topics.restart();
        assert_eq!(topics.send([named(first, end(1, 5))], [&[], &[]]).run().1, None, "{first}");
        assert_eq!(topics.sequencer.sequence.last.as_ref().unwrap().id, second);
    }
}

#[test]
fn a_failover_to_lower_positions_and_the_same_id_is_no_repeat() {
    let mut topics = Topics::default();
    topics.send([begin(5), end(5, 1)], [&[event(5, 1)], &[]]).run();
    let source = Source { time: position(9, 1).time, ..position(2, 1) };
    let later = Membership::Event { id: "5".into(), table: "shop.public.item".into(), ordinal: 1, source };
    let end = Boundary { id: "5:300".into(), ..end(9, 2) };
    let (taken, lack) = topics.send([end], [&[later], &[]]).run();
    assert!(taken == "0" && matches!(lack, Some(Lack::Events { taken: 1, count: 2, .. })), "{taken} {lack:?}");
}

#[test]
fn a_change_outside_any_transaction_goes_by_its_time() {
    let mut topics = Topics::default();
    let log = [begin(1), end(1, 1), begin(3), end(3, 1)];
    topics.send(log, [&[event(1, 1), event(3, 1)], &[Membership::Single(position(2, 1))]]);
    assert_eq!(topics.run(), ("0|1|0|".into(), None));
}

#[test]
fn snapshot_rows_and_older_changes_end_with_the_next_transaction() {
    let mut topics = Topics::default();
    topics.send([], [&[Membership::Snapshot { is_last: true }], &[Membership::Unlabelled(position(1, 1))]]);
    assert_eq!(topics.run(), ("0".into(), Some(Lack::Metadata(1))));
    assert_eq!(topics.send([begin(2), end(2, 1)], [&[event(2, 1)], &[]]).run(), ("10|".into(), None));
}

#[test]
fn a_later_snapshot_waits_for_the_transactions_before_it() {
    let mut topics = Topics::default();
    topics.send([begin(1), end(1, 1), begin(2), end(2, 1)], [&[event(1, 1), event(2, 1)], &[]]);
    assert_eq!(topics.send([], [&[], &[Membership::Snapshot { is_last: true }]]).run(), ("0|0|1".into(), None));
}

#[test]
fn events_that_followed_their_passed_ends_are_repeats_after_a_take_over() {
    let mut topics = Topics::default();
    let log = || [begin(1), end(1, 1), begin(2), end(2, 1)];
    topics.sequencer.sequence.released = vec!["1".into(), "2".into()];
    topics.send(log(), [&[], &[]]).run();
    topics.sequencer.sequence.released.clear();
    topics.send([], [&[event(1, 1), event(2, 1)], &[]]).run();
    topics.restart();
    assert_eq!(topics.send(log(), [&[event(1, 1), event(2, 1)], &[]]).run(), ("0|0|".into(), None));
}

#[test]
fn an_end_completes_no_snapshot_of_which_a_partition_hides_the_rest() {
    let mut topics = Topics { has_hidden: true, ..Topics::default() };
    topics.send([], [&[Membership::Snapshot { is_last: true }], &[]]);
    assert_eq!(topics.send([begin(1), end(1, 1)], [&[event(1, 1)], &[]]).run(), ("00".into(), None));
    topics.has_hidden = false;
    assert_eq!(topics.send([begin(2), end(2, 1)], [&[event(2, 1)], &[]]).run(), ("0|".into(), None));
}

#[test]
fn a_failover_among_passed_ends_does_not_make_the_next_transaction_a_repeat() {
    let mut topics = Topics::default();
    topics.send([begin(5), end(5, 1)], [&[event(5, 1)], &[]]).run();
    // These transactions have lower positions than the last, and commit in one millisecond.
    let event = |number: i64| {
        let source = Source { time: position(9, 1).time, ..position(number, 1) };
        Membership::Event { id: number.to_string(), table: "shop.public.item".into(), ordinal: 1, source }
    };
    let log = |number, count| [begin(number), end(number, count)].map(|it| Boundary { time: begin(9).time, ..it });
    topics.sequencer.sequence.released = vec!["1".into()];
    topics.send(log(1, 1), [&[], &[]]).run();
    topics.sequencer.sequence.released.clear();
    let (_, lack) = topics.send([log(2, 1), log(3, 2)].concat(), [&[event(1), event(3)], &[event(2)]]).run();
    assert!(matches!(lack, Some(Lack::Events { taken: 1, count: 2, .. })), "{lack:?}");
}
