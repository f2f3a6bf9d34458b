//! Reads the end of a topic, to find out which records an interrupted send wrote. Every call blocks.

use std::time::Instant;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::{BorrowedMessage, Headers};
use rdkafka::{Message, Offset, TopicPartitionList};

use super::super::TIMEOUT;
use super::super::shared::SharedContext;

/// An offset that no partition reaches.
const FAR: i64 = 1 << 62;

pub struct Tail<'a> {
    pub consumer: &'a BaseConsumer<SharedContext>,
    pub topic: &'a str,
    pub partition: i32,
}

fn code_of(error: KafkaError) -> Code {
    error.rdkafka_error_code().unwrap_or(Code::Unknown)
}

impl Tail<'_> {
    /// Fails with `TopicAuthorizationFailed` if the ACLs do not allow reading. Fetches no record.
    pub fn check_access(&self) -> Result<(), Code> {
        self.is_past_end(FAR).map(drop)
    }

    /// The last value of the header `name` that begins with `prefix`, from the offset `from` on, without the prefix.
    pub fn last_header(&self, from: i64, name: &str, prefix: &str) -> Result<Option<String>, Code> {
        let (start, end) = match self.settled_offsets() {
            Err(Code::UnknownPartition) => return Ok(None),
            offsets => offsets?,
        };
        if start > from {
            let (topic, partition) = (self.topic, self.partition);
            tracing::warn!(topic, partition, "Kafka has deleted records that were to be read back; some may repeat");
        }
        let (mut offset, mut last) = (from.max(start), None);
        self.seek(offset)?;
        while offset < end {
            let Some(record) = self.next()? else { break };
            let header = record.headers().and_then(|headers| headers.iter().find(|header| header.key == name));
            let value = header.and_then(|header| str::from_utf8(header.value?).ok()?.strip_prefix(prefix));
            last = value.map(str::to_owned).or(last);
            offset = record.offset() + 1;
        }
        Ok(last)
    }

    /// The first and end offsets, once all that the leader had at the time of the call can be read.
    ///
    /// Consumers see a record only when the in-sync replicas have it, and a record that is hidden until then must not
    /// be taken as unwritten. Kafka does not tell where the leader's log ends, but it refuses a fetch beyond that.
    fn settled_offsets(&self) -> Result<(i64, i64), Code> {
        let (mut at_most, mut gap) = (FAR, 1_i64);
        loop {
            let (start, end) = self.consumer.fetch_watermarks(self.topic, self.partition, TIMEOUT).map_err(code_of)?;
            if end >= at_most {
                return Ok((start, end));
            } else if self.is_past_end(end + gap)? {
                (at_most, gap) = (at_most.min(end + gap - 1), 1);
            } else {
                // Other producers keep the log growing, so aim further ahead.
                gap = (gap * 16).min(1 << 32);
            }
        }
    }

    /// Times out if the offset is in the log but stays hidden.
    fn is_past_end(&self, offset: i64) -> Result<bool, Code> {
        self.seek(offset)?;
        match self.next() {
            Err(Code::AutoOffsetReset) => Ok(true),
            found => found.map(|_| false),
        }
    }

    fn seek(&self, offset: i64) -> Result<(), Code> {
        let mut place = TopicPartitionList::new();
        place.add_partition_offset(self.topic, self.partition, Offset::Offset(offset)).map_err(code_of)?;
        self.consumer.assign(&place).map_err(code_of)
    }

    /// `None` at the end of the partition.
    fn next(&self) -> Result<Option<BorrowedMessage<'_>>, Code> {
        let began = Instant::now();
        while let Some(left) = TIMEOUT.checked_sub(began.elapsed()) {
            match self.consumer.poll(left) {
                Some(Ok(record)) => return Ok(Some(record)),
                Some(Err(KafkaError::PartitionEOF(_))) => return Ok(None),
                // The consumer looks for its group's coordinator, but needs none.
                Some(Err(KafkaError::MessageConsumption(Code::GroupAuthorizationFailed))) | None => {}
                // Another broker may be down while the partition's leader is up.
                Some(Err(KafkaError::MessageConsumption(Code::BrokerTransportFailure | Code::Resolve))) => {}
                Some(Err(error)) => return Err(code_of(error)),
            }
        }
        Err(Code::OperationTimedOut)
    }
}
