//! The commands that go over a whole view or projection.

use super::operate::{topic, view};
use super::{args, print};
use crate::error::{Attempt, VIEW_DIFFERS};
use crate::ops;
use crate::ops::prune::Pruned;
use crate::ops::verify::Flaw;
use crate::settings::Env;

pub async fn rebuild(env: &Env, args: args::Rebuild) -> Attempt<()> {
    let deployment = args.source.attach(env).await?;
    ops::rebuild(&deployment, &deployment.streams[deployment.triggers_of(view(&deployment, &args.view)?)]).await?;
    Ok(print(format_args!(
        "The service will rebuild {} in place. `viewkeeper status --watch {}` shows how far it is.\n",
        args.view,
        args.source.arguments()
    ))?)
}

fn word(flaw: Flaw) -> &'static str {
    match flaw {
        Flaw::Missing => "missing",
        Flaw::Extra => "extra",
        Flaw::Different => "different",
    }
}

pub async fn verify(env: &Env, args: args::Verify) -> Attempt<()> {
    let deployment = args.source.attach(env).await?;
    let chosen = args.view.as_deref().map(|name| view(&deployment, name)).transpose()?;
    let mut total = 0;
    for (index, view) in
        deployment.pipeline.views.iter().enumerate().filter(|(index, _)| chosen.is_none_or(|chosen| chosen == *index))
    {
        let report = ops::verify::verify(&deployment, index, args.repair).await?;
        let counts = [Flaw::Missing, Flaw::Extra, Flaw::Different]
            .map(|flaw| format!("{} {}", report.flaws.get(&flaw).unwrap_or(&0), word(flaw)));
        print(format_args!("{}: {} expected, {}\n", view.name, report.expected, counts.join(", ")))?;
        report.examples.iter().try_for_each(|(flaw, root)| print(format_args!("  {}: {root}\n", word(*flaw))))?;
        total += report.flaws.values().sum::<usize>();
    }
    let remedy = if args.repair { "; the service has been asked to build them" } else { "" };
    if total == 0 { Ok(()) } else { Err(VIEW_DIFFERS.error(format_args!("wrong documents: {total}{remedy}")).into()) }
}

pub async fn prune(env: &Env, args: args::Prune) -> Attempt<()> {
    let deployment = args.source.attach(env).await?;
    let Pruned { removed, kept } =
        ops::prune::prune(&deployment, topic(&deployment, &args.topic)?, args.before, args.execute).await?;
    let closing = match args.execute {
        _ if removed == 0 => "There is nothing to remove.",
        true => "Done, and kept in _viewkeeper_audit. The views are being rebuilt.",
        false => "This was a dry run. Add --execute to remove them.",
    };
    Ok(print(format_args!("Rows older than that: {removed}. Rows that stay: {kept}.\n{closing}\n"))?)
}
