//! The proxy under strain. `DIDBOT_STRAIN_SECONDS` sets how long the soak and the neighbours last.

mod limits;
mod memory;
mod neighbours;
mod soak;

use std::{env, fs, process::Command, thread};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::time::{Instant, Interval, MissedTickBehavior, interval};

use super::*;

const MIB: u64 = 1 << 20;

fn length() -> Duration {
    Duration::from_secs(env::var("DIDBOT_STRAIN_SECONDS").map_or(2, |text| text.parse().unwrap()))
}

/// Ticks that do not catch up after a pause of the machine.
fn pace(per_second: u32) -> Interval {
    let mut ticks = interval(Duration::from_secs(1) / per_second);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    ticks
}

fn workers() -> usize {
    thread::available_parallelism().unwrap().get()
}

fn allow_many_sockets() {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
}

fn command_under_ulimit(limit: &str) -> Command {
    let mut command = Command::new("sh");
    command.arg("-c").arg(format!(r#"ulimit {limit} && exec "$0" "$@""#));
    command.arg(Program::command().get_program());
    command
}

async fn under_ulimit(limit: &str, config: &str, app: Router) -> Program {
    Program::serve_with(command_under_ulimit(limit), config, &stand_in(app).await)
}

fn compressed(proxy: &Program, did: &str, encoding: &str, body: Vec<u8>) -> RequestBuilder {
    post(proxy, CREATE, did).header("content-encoding", encoding).body(body)
}
