//! The commands that act on a whole view or projection: `rebuild`, `verify`, `prune`, `reload` and `accept`. The work
//! is done in `engine::operations`; this file prints the results.

use itertools::Itertools;

use super::operate::{former_or_current_stream, topic, view};
use super::{args, print};
use crate::base::error::{Attempt, DOCUMENTS_HELD, VIEW_DIFFERS};
use crate::base::settings::Env;
use crate::engine::operations;
use crate::engine::operations::prune::{Prune, Pruned};
use crate::engine::operations::reload::ReloadEstimate;
use crate::engine::operations::verify::Mismatch;

pub async fn rebuild(env: &Env, args: args::Rebuild) -> Attempt<()> {
    let context = args.source.attach(env).await?;
    operations::rebuild(&context, view(&context, &args.view)?).await?;
    Ok(print(format_args!(
        "The service will rebuild {} in place. `viewkeeper status --watch {}` shows how far it is.\n",
        args.view,
        args.source.arguments()
    ))?)
}

fn word(flaw: Mismatch) -> &'static str {
    match flaw {
        Mismatch::Missing => "missing",
        Mismatch::Extra => "extra",
        Mismatch::Different => "different",
        Mismatch::Held => "held",
    }
}

pub async fn verify(env: &Env, args: args::Verify) -> Attempt<()> {
    let context = args.source.attach(env).await?;
    let chosen = args.view.as_deref().map(|name| view(&context, name)).transpose()?;
    let (mut total, mut all_held) = (0, 0);
    let views = &context.pipeline.views;
    // A view is right only if those that it reads are.
    let is_chosen = |index: &usize| {
        chosen.map_or(!views[*index].is_staged(), |it| it == *index || views[it].upstream.contains(index))
    };
    for (index, view) in (0..views.len()).filter(is_chosen).map(|index| (index, &views[index])) {
        let report = operations::verify::verify(&context, index, args.repair).await?;
        let wrong = report.mismatches.values().sum::<usize>();
        (total, all_held) = (total + wrong, all_held + report.mismatches.get(&Mismatch::Held).unwrap_or(&0));
        if view.is_part() {
            (wrong > 0)
                .then(|| print(format_args!("{}: {wrong} wrong among the totals in {}\n", view.owner, view.name)))
                .transpose()?;
            continue;
        }
        let held = report.mismatches.contains_key(&Mismatch::Held).then_some(Mismatch::Held);
        let mut counts = [Mismatch::Missing, Mismatch::Extra, Mismatch::Different]
            .into_iter()
            .chain(held)
            .map(|flaw| format!("{} {}", report.mismatches.get(&flaw).unwrap_or(&0), word(flaw)));
        print(format_args!("{}: {} expected, {}\n", view.name, report.expected, counts.join(", ")))?;
        report.examples.iter().try_for_each(|(flaw, root)| print(format_args!("  {}: {root}\n", word(*flaw))))?;
    }
    let remedy = if args.repair { "; the service has been asked to build them" } else { "" };
    match total - all_held {
        0 if all_held == 0 => Ok(()),
        0 => Err(DOCUMENTS_HELD.error(format_args!("held documents: {all_held}")).into()),
        wrong => Err(VIEW_DIFFERS.error(format_args!("wrong documents: {wrong}{remedy}")).into()),
    }
}

pub async fn prune(env: &Env, args: args::Prune) -> Attempt<()> {
    let context = args.source.attach(env).await?;
    let request = Prune { before: args.before, assume_whole: args.assume_whole, execute: args.execute };
    let stream = &former_or_current_stream(&context, &args.topic)?;
    let Pruned { removed, kept, has_left } = operations::prune::prune(&context, stream, request).await?;
    let closing = match args.execute {
        _ if removed == 0 && !has_left => "There is nothing to remove.",
        true => "Done, and kept in _viewkeeper_audit. The views are being rebuilt.",
        false => "This was a dry run. Add --execute to remove them.",
    };
    let which = if has_left { format!("from {}", args.topic) } else { "older than the snapshot".to_owned() };
    Ok(print(format_args!("Rows {which}: {removed}. Rows that stay: {kept}.\n{closing}\n"))?)
}

pub async fn reload(env: &Env, args: args::Reload) -> Attempt<()> {
    let context = args.source.attach(env).await?;
    let stream = &topic(&context, &args.topic)?;
    let ReloadEstimate { held, lost, is_trimmed, is_pruned } =
        operations::reload::reload(&context, stream, args.with_skipped, args.execute).await?;
    print(format_args!("Rows that the topic holds: {held}. Rows that it does not hold, and that are lost: {lost}.\n"))?;
    if is_trimmed {
        print(
            "Retention has trimmed the topic. Unless it holds a whole snapshot, the projection is then incomplete.\n",
        )?;
    }
    if is_pruned {
        print("Rows that `prune` removed come back if the topic still holds them, until they are pruned again.\n")?;
    }
    Ok(match args.execute {
        true => print(format_args!(
            "The service will reload {}, and this is kept in _viewkeeper_audit. `viewkeeper status --watch {}` shows how far it is.\n",
            stream.name,
            args.source.arguments()
        )),
        false => print("This was a dry run. Add --execute to reload it.\n"),
    }?)
}

pub async fn accept(env: &Env, args: args::Accept) -> Attempt<()> {
    let context = args.source.attach(env).await?;
    let stream = &former_or_current_stream(&context, &args.topic)?;
    let doubts = operations::accept::accept(&context, stream, args.execute).await?;
    doubts.iter().try_for_each(|doubt| print(format_args!("{doubt}\n")))?;
    let closing = match args.execute {
        _ if doubts.is_empty() => "This topic has nothing that can be accepted.",
        true => "The rows are accepted as they are, and this is kept in _viewkeeper_audit.",
        false => "This was a dry run. Add --execute to accept the rows as they are, right or not.",
    };
    Ok(print(format_args!("{closing}\n"))?)
}

pub async fn release(env: &Env, args: args::Release) -> Attempt<()> {
    let context = args.source.attach(env).await?;
    let stream = &former_or_current_stream(&context, &args.topic)?;
    let request = operations::release::Release { all: args.all, execute: args.execute };
    let halt = operations::release::release(&context, stream, request).await?;
    let what = if args.all { "every transaction that is in Kafka now" } else { "this transaction" };
    Ok(match args.execute {
        true => print(format_args!("{halt}\nReleased {what}. This is kept in _viewkeeper_audit.\n")),
        false => print(format_args!(
            "{halt}\nThis was a dry run. Add --execute to release {what}. Rows whose events are missing stay outdated.\n"
        )),
    }?)
}
