//! The `wait` command. The work is done in `engine::wait`.

use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::args::Source;
use super::print;
use crate::base::error::{Attempt, WAIT_TIMED_OUT};
use crate::base::settings::Env;
use crate::engine::wait::{self, Request, Waits};

const MAX_TIMEOUT: Duration = Duration::from_secs(7 * 86_400);

#[derive(Args)]
#[command(after_help = "Examples:
  viewkeeper wait -f pipeline.yaml --view customer_view
  viewkeeper wait -f pipeline.yaml --view customer_view --transaction 845 --timeout 5")]
pub struct Wait {
    #[command(flatten)]
    origin: Source,
    /// A view of the pipeline
    #[arg(long)]
    view: String,
    /// Wait for this source transaction: PostgreSQL's pg_current_xact_id(), a GTID, or the id in Debezium's records
    #[arg(long, value_name = "ID")]
    transaction: Option<String>,
    /// The transaction's source, if several of the view's sources have a transactionTopic
    #[arg(long, value_name = "NAME", requires = "transaction")]
    source: Option<String>,
    /// Give up after this many seconds
    #[arg(long, value_name = "SECONDS", default_value = wait::DEFAULT_TIMEOUT_SECONDS)]
    timeout: String,
}

pub async fn wait(env: &Env, args: Wait) -> Attempt<()> {
    let (began, timeout) = (Instant::now(), wait::timeout(&args.timeout, MAX_TIMEOUT)?);
    let silent =
        |_| WAIT_TIMED_OUT.error(format_args!("after {} s, the pipeline's state has not been read", args.timeout));
    let context = tokio::time::timeout(timeout, args.origin.attach(env)).await.map_err(silent)??;
    let request = Request { view: args.view, transaction: args.transaction, source: args.source, began, timeout };
    Waits::start(Arc::new(context), &CancellationToken::new()).wait(&request).await?;
    Ok(print(format_args!("{} holds {}\n", request.view, request.goal()))?)
}
