//! The pacer against the real meter.

mod chat_bot;
mod import;
mod import_pds;
pub mod middleware;
mod named_limits;
mod other_servers;
mod property;
mod python;
mod stock_pds;
mod typescript;
mod vectors;
mod virtual_time;

use std::time::Duration;

use didbot_pace::Call;
use didbot_serve::write_meter::{Account, Clock, Config, Refusal, WriteMeter};

/// One account of a meter that follows tokio's clock.
#[derive(Clone)]
pub struct Server {
    meter: WriteMeter,
    account: Account,
}

impl Server {
    fn new(config: &str) -> Self {
        let config: Config = config.parse().unwrap();
        let meter = WriteMeter::builder(&config).clock(Clock::tokio()).build().unwrap();
        Self { meter, account: "did:plc:paced".parse().unwrap() }
    }

    /// The budget as a client gets it, through JSON.
    async fn budget(&self) -> didbot_pace::Budget {
        let told = serde_json::to_string(&self.meter.budget(&self.account).await).unwrap();
        serde_json::from_str(&told).unwrap()
    }

    /// Makes a call that takes `trip` milliseconds to arrive and `work` to answer.
    async fn call(&self, call: &Call, trip: u64, work: u64) -> Result<(), Refusal> {
        sleep(trip).await;
        let _permit = self.meter.charge(&self.account, call).await?;
        sleep(work).await;
        Ok(())
    }
}

async fn sleep(millis: u64) {
    tokio::time::sleep(Duration::from_millis(millis)).await;
}
