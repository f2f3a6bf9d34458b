//! Calls to the Kubernetes API server. Every request has a timeout, and every failure gets an error code.

use std::time::Duration;

use kube::{Client, Config};

use crate::base::error::{API_REFUSED, API_UNREACHABLE, Error, NO_CLUSTER, Result};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// Uses the kubeconfig's current context if there is one, and otherwise the pod's service account.
pub async fn connect() -> Result<Client> {
    let config = Config::infer().await.map_err(|error| NO_CLUSTER.error(error))?;
    Client::try_from(config).map_err(|error| NO_CLUSTER.error(error))
}

pub fn classify(error: &kube::Error) -> Error {
    match error {
        kube::Error::Api(status) if status.code < 500 && status.code != 429 => API_REFUSED.error(&status.message),
        kube::Error::Api(status) => API_UNREACHABLE.error(&status.message),
        other => {
            let causes = std::iter::successors(Some(other as &dyn std::error::Error), |error| error.source());
            API_UNREACHABLE.error(causes.last().unwrap_or(other))
        }
    }
}

/// Awaits a request. `None` means a conflict (409): another writer was first, which is routine.
pub async fn request<T>(what: &str, request: impl Future<Output = kube::Result<T>>) -> Result<Option<T>> {
    match tokio::time::timeout(REQUEST_TIMEOUT, request).await {
        Ok(Ok(answer)) => Ok(Some(answer)),
        Ok(Err(kube::Error::Api(status))) if status.code == 409 => Ok(None),
        Ok(Err(error)) => Err(classify(&error).within(what)),
        Err(_) => Err(API_UNREACHABLE.error("no answer in time").within(what)),
    }
}
