//! Creates the real Kafka and MongoDB clients from the environment, for the updater and the operations commands.

use std::sync::Arc;

use crate::base::error::{Attempt, Result};
use crate::base::settings::{Env, Tuning};
use crate::decode::Decoder;
use crate::kafka::client::{KafkaBroker, KafkaSettings};
use crate::projection::stage::Dependencies;
use crate::store::mongo::{MongoSettings, MongoStore};

pub struct Servers {
    pub kafka: Arc<KafkaBroker>,
    pub tuning: Tuning,
    group: String,
    arguments: String,
    mongo: MongoSettings,
    decoder: Decoder,
}

impl Servers {
    /// Rejects invalid variables without waiting for any server. For `arguments`, see `Dependencies`.
    pub fn from_env(env: &Env, pipeline: &str, arguments: String) -> Result<Self> {
        let (kafka, mongo) = (KafkaSettings::from_env(env, pipeline)?, MongoSettings::from_env(env)?);
        let (tuning, decoder) = (Tuning::from_env(env)?, Decoder::from_env(env)?);
        let group = kafka.group.clone();
        Ok(Self { kafka: Arc::new(KafkaBroker::new(kafka)?), tuning, group, arguments, mongo, decoder })
    }

    pub async fn deps(&self) -> Attempt<Dependencies> {
        Ok(self.deps_on(self.mongo().await?))
    }

    pub async fn mongo(&self) -> Attempt<MongoStore> {
        MongoStore::connect(&self.mongo).await
    }

    pub fn deps_on(&self, store: MongoStore) -> Dependencies {
        Dependencies {
            store: Arc::new(store),
            broker: self.kafka.clone(),
            group: self.group.clone(),
            decoder: self.decoder.clone(),
            tuning: self.tuning.clone(),
            arguments: self.arguments.clone(),
        }
    }
}
