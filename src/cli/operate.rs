//! `status`, `pause`, `resume` and `offsets reset`, and the helpers shared with `maintain`. These commands connect
//! directly to MongoDB and Kafka, so they work whether or not the service is running.

use std::io::{IsTerminal, Read};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::args::{self, Source, Subject};
use super::{print, tables};
use crate::base::error::{Action, Attempt, BAD_REQUEST, FILE_UNREADABLE, Fault, Result};
use crate::base::settings::Env;
use crate::base::text;
use crate::engine::monitor::sample::{BrokerState, Sample, StoreState};
use crate::engine::monitor::sources::SourceFacts;
use crate::engine::monitor::status::{Status, seconds_between};
use crate::engine::operations;
use crate::engine::operations::reset::{Reset, Target};
use crate::engine::operations::unused::Unused;
use crate::engine::register::spec_text;
use crate::kafka::events_file;
use crate::pipeline;
use crate::projection::stage::{Context, Stream};
use crate::service::{Servers, kubernetes};
use crate::store::formats::audit::AuditAction;
use crate::store::formats::outbox;
use crate::store::formats::registration::MemberState;
use crate::store::retry::retry_on_conflict;

const UNSENT_AFTER_SECONDS: i64 = 5;

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

impl Source {
    pub async fn load(&self) -> Result<Arc<pipeline::Pipeline>> {
        match &self.file {
            Some(file) => pipeline::load(file).map(Arc::new),
            None => {
                let (pipeline, refusal) = kubernetes::load(self.pipeline.as_deref().unwrap_or_default()).await?;
                refusal.inspect(|why| eprintln!("warning: {why}\nThis command uses the last spec that ran."));
                Ok(pipeline)
            }
        }
    }

    /// Connects to the servers. Fails unless this pipeline is the one that the service ran last.
    pub async fn attach(&self, env: &Env) -> Attempt<Context> {
        let pipeline = self.load().await?;
        let context =
            Context::attach(Servers::from_env(env, &pipeline.name, self.arguments())?.deps().await?, pipeline).await?;
        if spec_text(&context.pipeline)? != context.registration.spec {
            let generation = context.registration.generation;
            let why = format!("this pipeline differs from the one last run (generation {generation}); use that one");
            return Err(BAD_REQUEST.error(why).into());
        }
        Ok(context)
    }

    /// `-f PATH` or `--pipeline NAME`, for suggested commands. The path is absolute, so they work from any folder.
    pub fn arguments(&self) -> String {
        match &self.file {
            Some(file) => {
                let path = std::path::absolute(file).unwrap_or_else(|_| file.clone());
                format!("-f {}", shlex::try_quote(&path.to_string_lossy()).unwrap_or_default())
            }
            None => format!("--pipeline {}", self.pipeline.as_deref().unwrap_or_default()),
        }
    }
}

/// The stream that a topic feeds, or used to feed if its rows have not been pruned.
pub fn topic(context: &Context, name: &str) -> Result<Stream> {
    find(context, name, |stream| stream.wants(name))
        .or_else(|_| find(context, name, |stream| dropped(stream, name).is_some_and(|it| it != MemberState::Pruned)))
}

/// The stream for `prune` and `accept`. If a topic has moved to another projection, this is its former projection until
/// the rows there have been pruned or accepted.
pub fn former_or_current_stream(context: &Context, name: &str) -> Result<Stream> {
    find(context, name, |stream| matches!(dropped(stream, name), Some(MemberState::Open | MemberState::Pruning)))
        .or_else(|_| topic(context, name))
}

fn dropped(stream: &Stream, topic: &str) -> Option<MemberState> {
    stream.members.as_ref()?.dropped(topic)
}

fn find(context: &Context, name: &str, is_its: impl Fn(&&Stream) -> bool) -> Result<Stream> {
    let stream = context.streams.iter().find(is_its).ok_or_else(|| {
        let all: Vec<_> = context.streams.iter().map(|stream| stream.topic.as_str()).collect();
        BAD_REQUEST.error(format_args!("the pipeline has no topic {name:?}; it reads {}", all.join(", ")))
    })?;
    Ok(Stream { named: Some(name.to_owned()), ..stream.clone() })
}

/// The view's index.
pub fn view(context: &Context, name: &str) -> Result<usize> {
    context.pipeline.declared_view(name)
}

impl Subject {
    fn stream(&self, context: &Context) -> Result<Stream> {
        match &self.view {
            Some(name) => Ok(context.streams[context.triggers_of(view(context, name)?)].clone()),
            None => topic(context, self.topic.as_deref().unwrap_or_default()),
        }
    }
}

fn label(stream: &Stream) -> String {
    match stream.members {
        Some(_) => format!("The projection {}, with all its topics,", stream.name),
        None if stream.is_source() || stream.is_of_transactions() => format!("The topic {}", stream.topic),
        None => format!("The view {}", stream.name),
    }
}

pub async fn status(env: &Env, args: args::Status) -> Attempt<()> {
    let context = args.source.attach(env).await?;
    if let Some(name) = &args.topic {
        let (partition, record) =
            operations::offending_record(&context, &topic(&context, name)?, args.partition).await?;
        eprintln!("partition {partition}, offset {}", record.offset);
        return Ok(print(format_args!("{}\n", events_file::to_json(name, &record.message)))?);
    }

    if !args.watch {
        return report(&context, &args).await;
    }
    loop {
        if std::io::stdout().is_terminal() {
            print(CLEAR_SCREEN)?;
        }
        match report(&context, &args).await {
            Err(Fault::Failed(outage)) if outage.code.action == Action::Wait => eprintln!("{outage}"),
            reported => reported?,
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

async fn report(context: &Context, args: &args::Status) -> Attempt<()> {
    let mut sample = Sample { stored: StoreState::read(context, Default::default()).await?, ..Sample::default() };
    // A Kafka error is reported last: halts and staleness are in MongoDB, and are worth showing without Kafka.
    let mut unused = Unused { collections: operations::unused::collections(context).await?, topics: Vec::new() };
    let kafka = async {
        sample.kafka = Some(retry_on_conflict!(BrokerState::read(context, sample.stored.now))?);
        sample.source_facts = SourceFacts::default().fetch_missing(context, &sample).await?;
        unused.topics = operations::unused::topics(context).await?;
        Attempt::Ok(())
    };
    let kafka = kafka.await;
    sample.judge(context);
    let status = Status::new(context, &sample).with_keys();
    let held = operations::held::list(context).await?;
    if args.json {
        let mut json = serde_json::json!(status);
        json["heldDocuments"] = serde_json::json!(held);
        json["unused"] = serde_json::json!(unused);
        print(format_args!("{json:#}\n"))?;
    } else {
        print(tables::status(&status, &context.deps.arguments))?;
        print(tables::held(&held))?;
        if !unused.is_empty() {
            let (list, arguments) = (super::unused::list(&unused), &context.deps.arguments);
            print(format_args!("\n{list}  next: viewkeeper drop-unused {arguments}\n"))?;
        }
        let mut session = context.deps.store.session().await?;
        let unsent = outbox::waiting_since(session.as_mut(), context.name()).await?;
        let age = |since| seconds_between(since, sample.stored.time()) as i64;
        if let Some(seconds) = unsent.map(age).filter(|seconds| *seconds >= UNSENT_AFTER_SECONDS) {
            print(format_args!(
                "\nEvents have waited {seconds} seconds to be published; look for FD_RTVU_E3003 in the log.\n"
            ))?;
        }
        if let Some(seconds) = sample.stored.seconds_without_replica() {
            print(format_args!("\nNo replica has been seen for {seconds} seconds.\n"))?;
        }
    }
    kafka.map_err(|fault| Fault::Failed(fault.into_error().within("the lags above are unknown")))
}

pub async fn pause(env: &Env, args: args::Pause) -> Attempt<()> {
    let context = args.source.attach(env).await?;
    let stream = &args.subject.stream(&context)?;
    operations::set_paused(&context, stream, true).await?;
    Ok(print(format_args!("{} is paused until you resume it.\n", label(stream)))?)
}

fn read_value(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = text::open(path).and_then(|input| text::as_utf8(input).read_to_end(&mut bytes));
    read.map_err(|error| FILE_UNREADABLE.error(error).within(path.display()))?;
    // An empty value would be applied as a tombstone, so a failed shell redirection could delete the row.
    if bytes.trim_ascii().is_empty() {
        return Err(BAD_REQUEST.error("the replacement is empty; to delete the row, give the format's delete message"));
    }
    Ok(bytes)
}

pub async fn resume(env: &Env, args: args::Resume) -> Attempt<()> {
    let value = args.replace_value.as_deref().map(read_value).transpose()?;
    let context = args.source.attach(env).await?;
    let stream = &args.subject.stream(&context)?;
    let outcome = if let Some(value) = value {
        let (partition, offset) = operations::replace_value(&context, stream, args.partition, &value).await?;
        format!(
            "resumes with the corrected value at partition {partition}, offset {offset}. This is recorded in _viewkeeper_audit"
        )
    } else {
        let before = operations::set_paused(&context, stream, false).await?;
        match before.iter().find_map(|checkpoint| checkpoint.halt.as_ref()) {
            Some(halt) => format!("is tried again now. It stays halted unless the cause of {} has gone", halt.code),
            None if before.iter().any(|checkpoint| checkpoint.paused) => "is resumed".to_owned(),
            None => "was not paused".to_owned(),
        }
    };
    Ok(print(format_args!("{} {outcome}.\n", label(stream)))?)
}

pub async fn reset(env: &Env, args: args::Reset) -> Attempt<()> {
    let context = args.source.attach(env).await?;
    let to = &args.to;
    let named =
        to.to_offset.map(Target::Offset).or(to.to_datetime.map(Target::Time)).or(to.shift_by.map(Target::Shift));
    let target = named.unwrap_or(if to.to_latest { Target::Latest } else { Target::Earliest });
    let request = Reset { partition: args.partition, target, execute: args.execute };
    let stream = &topic(&context, &args.topic)?;
    let moves = operations::reset::reset(&context, stream, request).await?;
    print(tables::moves(&moves))?;
    let passed = context.owner(stream).filter(|_| moves.iter().any(|each| each.action == Some(AuditAction::Skip)));
    if let Some(view) = passed {
        print(format_args!(
            "\nPassing triggers mends no document. The service builds all of {view} again, and halts again at any \
             document that it cannot build.\nTo mend one, fix its rows at the source or change the view. To let the \
             other documents go on meanwhile, give the view `onError: holdDocument`.\n"
        ))?;
    }
    let closing = match args.execute {
        _ if moves.iter().all(|each| each.action.is_none()) => "There is nothing to change.",
        true if passed.is_some() => "The offsets are moved, and that is kept in _viewkeeper_audit.",
        true => "Done, and kept in _viewkeeper_audit.",
        false => "This was a dry run. Add --execute to make the change.",
    };
    Ok(print(format_args!("\n{closing}\n"))?)
}
