//! `didbot-meter account`: changes one account's section of the config, and has the proxy reload.

mod section;

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::{MetadataExt, fchown},
    path::Path,
    time::{Duration, SystemTime},
};

use anyhow::{Context, bail, ensure};
use didbot_serve::write_meter::config::Mode;
use tempfile::NamedTempFile;
use tokio::time::timeout;

use self::section::{Replaced, Rule, Section};
use super::{
    output::print,
    running::{self, ConfigFile},
};
use crate::{
    pds::{Client, Lookup, Name},
    setup::{Flags, Setup},
};

/// A DID needs nothing from the PDS, so a PDS that hangs must not hold up a block.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(1);
const LONGEST_TERM: Duration = Duration::from_secs(100 * 365 * 86_400);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Its handle, its DID, or a link to its profile
    account: String,
    #[command(flatten)]
    action: Action,
    /// End it after this time, such as 30m, 12h or 1d
    #[arg(long = "for", value_name = "TIME", value_parser = parse_term, conflicts_with = "clear")]
    term: Option<Duration>,
    #[command(flatten)]
    file: ConfigFile,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct Action {
    /// Refuse all its writes
    #[arg(long)]
    block: bool,
    /// Lift its own limits; shared buckets still apply
    #[arg(long)]
    exempt: bool,
    /// Put it on one of the config's plans
    #[arg(long, value_name = "NAME")]
    plan: Option<String>,
    /// Give it the default budget again
    #[arg(long)]
    clear: bool,
}

impl Action {
    fn rule(&self) -> Option<Rule<'_>> {
        match &self.plan {
            Some(plan) => Some(Rule::Plan(plan)),
            None if self.block => Some(Rule::Block),
            None => self.exempt.then_some(Rule::Exempt),
        }
    }
}

fn parse_term(text: &str) -> anyhow::Result<Duration> {
    let term = humantime::parse_duration(text)?;
    ensure!((Duration::from_secs(1)..=LONGEST_TERM).contains(&term), "give 1s to 100 years");
    Ok(term)
}

pub(crate) async fn run(args: &Args) -> anyhow::Result<()> {
    let shown = args.file.path.display();
    // A link must stay a link.
    let path = args.file.path.canonicalize().with_context(|| format!("cannot read {shown}"))?;
    let folder = File::open(path.parent().unwrap_or(&path))?;
    // Two commands at once would each save a file that lacks the other's change.
    folder.lock().with_context(|| format!("cannot lock the folder of {shown}"))?;

    let (text, setup) = args.file.read()?;
    if let Some(plan) = &args.action.plan {
        let plans = Vec::from_iter(setup.config.plans.keys());
        ensure!(plans.contains(&plan), "{shown} has no plan {plan:?}; its plans are {plans:?}");
    }
    let (did, handle) = find(&args.account, &setup).await?;
    let until = args.term.map(|term| SystemTime::now() + term);
    let section = args.action.rule().map(|rule| Section { rule, until, handle: handle.as_deref() });

    let unchanged = || format!("{shown} was not changed");
    let replaced = section::replace(&text, &did, section.as_ref()).with_context(unchanged)?;
    let check = || Setup::new(replaced.text.parse()?, Flags::default());
    let setup = check().with_context(unchanged)?;
    if replaced.text != text {
        let saved = save(&path, &replaced.text).and_then(|()| folder.sync_all());
        saved.with_context(|| {
            format!("cannot save {shown}; run this as a user who may write its folder")
        })?;
    }

    let reloaded = running::reload(&replaced.text, &setup).await;
    let name = handle.as_ref().map_or(did.clone(), |handle| format!("{handle} ({did})"));
    print(&report(&name, section.as_ref(), &replaced))?;
    reloaded.with_context(|| format!("the change to {shown} is not in force yet"))?;
    print("The proxy has reloaded.\n")?;
    if args.action.block && setup.config.meter.mode == Mode::Shadow {
        bail!(
            "the proxy is in shadow mode, so the writes still go through; set meter.mode = \"enforce\""
        );
    }
    Ok(())
}

/// The DID that was meant, and its handle if the PDS tells it.
async fn find(typed: &str, setup: &Setup) -> anyhow::Result<(String, Option<String>)> {
    let pds = Client::new(setup.upstream.clone(), setup.upstream_timeout);
    let did = match Name::from_pasted(typed) {
        Name::Did(did) => did,
        Name::Handle(handle) => {
            let advice = "give its DID, which the status page shows";
            return match pds.look_up(&handle).await {
                Ok(Lookup::Found { did, handle }) => Ok((did, handle)),
                Ok(Lookup::Inactive) => bail!("{handle} is deactivated or taken down; {advice}"),
                Ok(Lookup::NotFound) => bail!("the PDS has no account {handle}"),
                Err(failure) => Err(failure).context(format!("cannot look up {handle}; {advice}")),
            };
        }
        Name::Fragment(text) => bail!("{text:?} is not a whole handle or DID"),
    };
    let doubt = match timeout(CONFIRM_TIMEOUT, pds.look_up(&did)).await {
        Ok(Ok(Lookup::Found { handle, .. })) => return Ok((did, handle)),
        Ok(Ok(_)) => format!("the PDS has no account {did}"),
        Ok(Err(_)) | Err(_) => format!("the PDS did not say whether it has {did}"),
    };
    // An account that is about to move in is not on the PDS yet.
    let is_listed = setup.config.accounts.contains_key(&did);
    ensure!(
        is_listed || !Name::is_miscopied_did(&did),
        "{doubt}, and a did:plc has 24 letters and digits"
    );
    eprintln!("warning: {doubt}");
    Ok((did, None))
}

/// Replaces the file in one step, with one that has its owner and its mode.
fn save(path: &Path, text: &str) -> io::Result<()> {
    let old = fs::metadata(path)?;
    let mut new = NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    new.write_all(text.as_bytes())?;
    fchown(&new, Some(old.uid()), Some(old.gid()))?;
    new.as_file().set_permissions(old.permissions())?;
    new.as_file().sync_all()?;
    new.persist(path)?;
    Ok(())
}

fn report(name: &str, section: Option<&Section<'_>>, replaced: &Replaced) -> String {
    let state = match section.map(|section| &section.rule) {
        Some(Rule::Block) => "is blocked".into(),
        Some(Rule::Exempt) => "is exempt".into(),
        Some(Rule::Plan(plan)) => format!("is on the plan {plan}"),
        None => "has the default budget".into(),
    };
    let until = section.and_then(|section| section.until).map(humantime::format_rfc3339_seconds);
    let until = until.map(|until| format!(" until {until}, and then has the default budget"));
    let mut report = format!("Saved: {name} {state}{}.\n", until.unwrap_or_default());
    if !replaced.old_lines.is_empty() {
        let kept = if replaced.is_old_kept { ", which stays in the file as a comment" } else { "" };
        report += &format!("That replaces this{kept}:\n  {}\n", replaced.old_lines.join("\n  "));
    }
    report
}
