//! The `chat_bot` example against the `chat` example, over a real socket.

use std::{
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use tokio::time::Instant;

use crate::harness::{built, program::Process};

#[test]
fn the_bot_paces_itself_from_the_greeting_and_its_cards_last_value_arrives() {
    let mut chat = Command::new(built("chat"));
    let mut chat = Process(chat.arg("127.0.0.1:0").stdout(Stdio::piped()).spawn().unwrap());
    let listening =
        BufReader::new(chat.0.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    let url = format!("{}/bots/counter", listening.strip_prefix("listening on ").unwrap());

    let start = Instant::now();
    let bot = Command::new(built("chat_bot")).arg(url).output().unwrap();
    assert!(bot.status.success(), "{}", String::from_utf8_lossy(&bot.stderr));
    let printed = String::from_utf8(bot.stdout).unwrap();
    let [lines @ .., card, totals] = &*Vec::from_iter(printed.lines()) else { panic!("{printed}") };

    let mut counts =
        Vec::from_iter(lines.iter().map(|line| line.trim_matches('"').parse::<u32>().unwrap()));
    counts.sort_unstable();
    assert!(counts.into_iter().eq(1..=12), "{printed}");
    assert_eq!(*card, r#""step 200 of 200""#);
    let numbers = Vec::from_iter(totals.split(' ').filter_map(|word| word.parse::<u64>().ok()));
    let [_, frames, refused] = numbers[..] else { panic!("{totals}") };
    assert!((1..=4 * start.elapsed().as_secs()).contains(&frames), "{totals}");
    // Unpaced, seven lines are refused at once. One round of five may be if this machine stalls
    // for longer than the margin.
    assert!(refused <= 5, "{totals}");
}
