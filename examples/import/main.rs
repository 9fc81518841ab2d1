//! Imports a JSON Lines file of records into a PDS, as fast as its budget allows and no faster.
//!
//! ```sh
//! PDS_PASSWORD=... cargo run --example import -- posts.jsonl --pds https://pds.example --account me.example
//! ```

mod batches;
mod display;
mod input;
mod pds;
mod progress;
mod records;

use std::{env, path::PathBuf, process::ExitCode};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use indicatif::ProgressBar;
use reqwest::Url;

use crate::{input::Input, pds::Pds, progress::Progress};

/// Imports records into a PDS, paced to its budget. The password is read from PDS_PASSWORD.
///
/// Stop it at any time: the same command goes on from where it was.
#[derive(Parser)]
#[command(name = "import")]
struct Args {
    /// A JSON Lines file, or - for standard input: one record a line, whose `$type` is its collection
    file: PathBuf,
    /// The PDS, such as https://pds.example
    #[arg(long, value_name = "URL")]
    pds: Url,
    /// The account's handle or DID
    #[arg(long)]
    account: String,
    /// Where to note how far the import has come [default: FILE.progress; required for a pipe]
    #[arg(long, value_name = "PATH")]
    progress: Option<PathBuf>,
    /// Only say how long the import will take
    #[arg(long)]
    dry_run: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Err(error) = import(Args::parse()).await else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

async fn import(Args { file, pds, account, progress, dry_run }: Args) -> Result<()> {
    ensure!(
        progress.is_some() || !Input::is_pipe(&file),
        "{} is a pipe, so say with --progress PATH where to note how far the import has come",
        file.display(),
    );
    let path = progress.unwrap_or_else(|| file.with_added_extension("progress"));
    let input = Input::new(file)?;
    records::read(&input)?.try_for_each(|record| record.map(drop))?;

    let password = env::var("PDS_PASSWORD").context("set PDS_PASSWORD to an app password")?;
    let bar = ProgressBar::hidden();
    let announce = {
        let bar = bar.downgrade();
        move |wait: &_| bar.upgrade().iter().for_each(|bar| display::announce(bar, wait))
    };
    let pds = Pds::log_in(pds, &account, &password, announce).await?;
    let mut progress = Progress::load(path, &pds.did)?;
    progress.catch_up(&input, &pds).await?;

    let (done_before, mut records, mut calls) = (progress.records(), 0, Vec::new());
    for batch in batches::pack(&input, &progress, &pds.pacer, u64::MAX)? {
        let batch = batch?;
        records += batch.records;
        calls.push(batch.call);
    }
    let time = match pds.pacer.budget().ops() {
        Some(_) => format!("at least {}", display::time_for(&pds.pacer, &calls)?),
        None => "as fast as the server takes them, since it tells no rate".into(),
    };
    println!("{records} records to import ({done_before} done before): {time}");
    if dry_run {
        return Ok(());
    }

    progress.save()?;
    display::show(&bar, &pds.pacer, calls)?;
    write(&input, &mut progress, &pds, &bar).await.inspect_err(|_| bar.abandon())?;
    bar.finish_and_clear();
    let imported = progress.records() - done_before;
    ensure!(imported >= records, "the file ended after {imported} records: it has changed");
    println!("imported {imported} records");
    Ok(())
}

/// Writes the records that `progress` has not passed.
///
/// A PDS that rejects a batch does not say which record is at fault. So the batches are halved
/// until one record is rejected alone, and all before it are written.
async fn write(input: &Input, progress: &mut Progress, pds: &Pds, bar: &ProgressBar) -> Result<()> {
    let mut batches = batches::pack(input, progress, &pds.pacer, u64::MAX)?;
    while let Some(batch) = batches.next().transpose()? {
        // The answer may have been lost, or a run that was killed may have sent it just before.
        if let Err(error) = pds.apply_writes(batch.body).await
            && !progress.finds(&batch.last, pds).await.unwrap_or(false)
        {
            let (first, last) = (batch.first_line, batch.last.line);
            if !pds::is_invalid(&error) {
                let stopped = format!("stopped at lines {first} to {last}; run again to go on");
                return Err(error.context(stopped));
            } else if batch.records == 1 {
                let stopped = format!("stopped at line {first}; mend it and run again to go on");
                return Err(error.context(stopped));
            }
            batches = batches::pack(input, progress, &pds.pacer, batch.records.div_ceil(2))?;
            continue;
        }
        progress.pass(&batch.last);
        progress.save()?;
        bar.inc(batch.records);
    }
    Ok(())
}
