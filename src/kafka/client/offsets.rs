//! Requests offsets from Kafka for many partitions at once, and retries while a partition's leader is changing.

use std::collections::BTreeMap;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::topic_partition_list::TopicPartitionListElem;
use rdkafka::{Offset, TopicPartitionList};
use tokio::time::Instant;

use super::shared::SharedContext;
use super::{KafkaBroker, QueryClient, TIMEOUT, partition_list};
use crate::base::error::Attempt;
use crate::kafka::Partition;

/// How long to wait for a partition's new leader. A broker that is opening hundreds of new partitions needs seconds.
const LEADER_CHANGE_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_DELAY: Duration = Duration::from_millis(100);

type Request = fn(&BaseConsumer<SharedContext>, TopicPartitionList, Duration) -> KafkaResult<TopicPartitionList>;

/// Whether a broker answered that it is not yet, or no longer, a partition's leader. That is routine after a topic is
/// created and during a rolling restart. librdkafka then looks up the leader, but does not retry the request.
fn is_leader_change(error: &KafkaError) -> bool {
    matches!(
        error.rdkafka_error_code(),
        Some(
            Code::NotLeaderForPartition
                | Code::OffsetNotAvailable
                | Code::ReplicaNotAvailable
                | Code::FencedLeaderEpoch
                | Code::UnknownLeaderEpoch
        )
    )
}

impl KafkaBroker {
    /// Sends the request, with retries during a change of leader. An error for any partition fails the whole call.
    async fn request_with_retry(
        &self,
        client: &QueryClient,
        what: &str,
        asked: &TopicPartitionList,
        request: Request,
    ) -> Attempt<TopicPartitionList> {
        let deadline = Instant::now() + LEADER_CHANGE_TIMEOUT;
        loop {
            let asked = asked.clone();
            let answer = client.blocking(move |client| {
                let answer = request(client, asked, TIMEOUT)?;
                answer.elements().iter().try_for_each(TopicPartitionListElem::error)?;
                Ok(answer)
            });
            match answer.await? {
                Ok(answer) => return Ok(answer),
                Err(error) if is_leader_change(&error) && Instant::now() < deadline => {
                    tokio::time::sleep(RETRY_DELAY).await
                }
                Err(error) => return Err(self.connection.fault(what, error.rdkafka_error_code())),
            }
        }
    }

    /// Makes one request for many partitions, and applies `read` to each partition for which an offset came back.
    pub(super) async fn offsets<T>(
        &self,
        client: &QueryClient,
        what: &str,
        asked: TopicPartitionList,
        request: Request,
        read: impl Fn(i64, &TopicPartitionListElem<'_>) -> T,
    ) -> Attempt<BTreeMap<Partition, T>> {
        let mut found = BTreeMap::new();
        if asked.count() == 0 {
            return Ok(found);
        }
        for element in self.request_with_retry(client, what, &asked, request).await?.elements() {
            if let Offset::Offset(offset) = element.offset() {
                found.insert(Partition::new(element.topic(), element.partition()), read(offset, &element));
            }
        }
        Ok(found)
    }

    pub(super) async fn list_offsets(
        &self,
        client: &QueryClient,
        partitions: &[Partition],
        at: Offset,
    ) -> Attempt<BTreeMap<Partition, i64>> {
        let asked = partition_list(partitions, at);
        self.offsets(client, "listing offsets", asked, BaseConsumer::offsets_for_times, |offset, _| offset).await
    }
}

/// A real broker cannot be made to change leader at the right moment, so these tests use librdkafka's mock cluster.
#[cfg(test)]
mod tests {
    use rdkafka::mocking::MockCluster;
    use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr, RDKafkaRespErr::*};

    use super::*;
    use crate::base::error::ACCESS_DENIED;
    use crate::base::settings::Env;
    use crate::kafka::Broker;
    use crate::kafka::client::KafkaSettings;

    async fn bounds_after(errors: &[RDKafkaRespErr]) -> Attempt<Vec<std::ops::Range<i64>>> {
        let cluster = MockCluster::new(1).unwrap();
        cluster.create_topic("item", 2, 1).unwrap();
        cluster.request_errors(RDKafkaApiKey::ListOffsets, errors);
        let env = Env::from_iter([("KAFKA_BROKERS", cluster.bootstrap_servers())]);
        let broker = KafkaBroker::new(KafkaSettings::from_env(&env, "shop").unwrap()).unwrap();
        Ok(broker.bounds(Partition::all("item", 2)).await?.into_values().collect())
    }

    #[tokio::test]
    async fn a_handover_is_waited_out() {
        let errors = [
            RD_KAFKA_RESP_ERR_NOT_LEADER_FOR_PARTITION,
            RD_KAFKA_RESP_ERR_NOT_LEADER_FOR_PARTITION,
            RD_KAFKA_RESP_ERR_OFFSET_NOT_AVAILABLE,
        ];
        assert_eq!(bounds_after(&errors).await, Ok(vec![0..0, 0..0]));
    }

    #[tokio::test]
    async fn a_refusal_is_not_asked_again() {
        let fault = bounds_after(&[RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED]).await.unwrap_err();
        assert!(fault.into_error().is(ACCESS_DENIED));
    }
}
