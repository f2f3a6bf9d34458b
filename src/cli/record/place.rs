//! A record's place in Kafka, as `--skip` takes it.

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;

use crate::kafka::Partition;

#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    pub partition: Partition,
    pub offset: i64,
}

impl FromStr for Place {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let [topic, number, offset] = text.split(':').collect_array()?;
            let (number, offset) = (number.parse().ok()?, offset.parse().ok()?);
            let place = Self { partition: Partition::new(topic, number), offset };
            (!topic.is_empty() && number >= 0 && offset >= 0).then_some(place)
        };
        parse().ok_or("give TOPIC:PARTITION:OFFSET, such as shop.public.customer:0:17")
    }
}

impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}:{}", self.partition.topic, self.partition.number, self.offset)
    }
}
