//! Each limit of `config/chat.toml` and `config/chat-people.toml`.

use didbot_serve::write_meter::Call;
use serde_json::{Value, json};

use super::{Chat, Line, about, command, read, send};
use crate::harness::app::{account, ms};

/// Shows a window's figure, that rest saves nothing up, its exact wait, and that it slides. Leaves
/// it full.
async fn assert_window(chat: &Chat, line: &mut Line, call: Value, window: (&str, usize, u64)) {
    let (name, limit, period) = window;
    chat.advance(3_600_000);
    line.ok(call.clone()).await;
    chat.advance(300);
    line.repeat(limit - 1, call.clone()).await;
    line.limited(call.clone(), name, period - 300).await;
    chat.advance(period - 301);
    line.limited(call.clone(), name, 1).await;
    chat.advance(1);
    line.ok(call.clone()).await;
    line.limited(call, name, if limit == 1 { period } else { 300 }).await;
}

async fn start() -> (Chat, Line) {
    let chat = Chat::start().await;
    let bot = chat.connect("bots/echo").await;
    (chat, bot)
}

#[tokio::test]
async fn a_line_has_100_calls_a_second_in_bursts_of_500() {
    let (chat, mut bot) = start().await;
    assert_eq!(bot.calls_left().await, 500);
    bot.limited(read("rust"), "calls", 10).await;
    chat.advance(9);
    bot.limited(read("rust"), "calls", 1).await;
    chat.advance(1);
    bot.ok(read("rust")).await;
    chat.advance(1_000);
    assert_eq!(bot.calls_left().await, 100);
    chat.advance(3_600_000);
    assert_eq!(bot.calls_left().await, 500);
}

/// Asks the meter, because the service answers a line's calls one at a time.
#[tokio::test]
async fn a_line_has_32_calls_in_flight() {
    let (meter, bot) = (Chat::start().await.bots, account("echo"));
    let [call, elsewhere] = ["1", "2"].map(|line| Call::new("answer").with_scope("line", line));
    let mut permits = Vec::new();
    for _ in 0..32 {
        permits.push(meter.charge(&bot, &call).await.unwrap());
    }
    let refusal = meter.charge(&bot, &call).await.unwrap_err();
    assert_eq!((refusal.limit(), refusal.wait()), (Some("in_flight"), Some(ms(100))));
    assert!(meter.charge(&bot, &elsewhere).await.is_ok());
    permits.pop();
    assert!(meter.charge(&bot, &call).await.is_ok());
}

#[tokio::test]
async fn a_server_takes_50_calls_in_a_second() {
    let (chat, mut bot) = start().await;
    assert_window(&chat, &mut bot, read("rust"), ("server_calls", 50, 1_000)).await;
    bot.ok(read("zig")).await;
    chat.connect("bots/other").await.ok(read("rust")).await;
}

#[tokio::test]
async fn every_call_about_a_server_spends_its_window() {
    let (chat, mut bot) = start().await;
    let message = bot.ok(send("rust", "general")).await["message"].take();
    let moderate = json!({"call": "moderate", "server": "rust", "person": "ann"});
    let about_message = ["edit", "frame", "react", "delete"].map(|call| about(call, &message));
    for call in [send("rust", "general"), moderate].into_iter().chain(about_message) {
        chat.advance(1_000);
        bot.repeat(49, read("rust")).await;
        bot.ok(call).await;
        bot.limited(read("rust"), "server_calls", 1_000).await;
    }
}

#[tokio::test]
async fn a_channel_takes_5_lines_in_a_second() {
    let (chat, mut bot) = start().await;
    assert_window(&chat, &mut bot, send("rust", "general"), ("channel_lines", 5, 1_000)).await;
    bot.ok(send("rust", "help")).await;
    bot.ok(send("zig", "general")).await;
}

#[tokio::test]
async fn a_message_takes_4_edits_or_frames_or_editing_answers_in_a_second() {
    let (chat, mut bot) = start().await;
    let (mut person, card) = chat.card(&mut bot, "ann", false).await;
    for call in ["edit", "frame"] {
        assert_window(&chat, &mut bot, about(call, &card), ("message_edits", 4, 1_000)).await;
    }
    let other = bot.ok(send("rust", "general")).await["message"].take();
    bot.ok(about("edit", &other)).await;

    chat.advance(1_000);
    person.ok(about("press", &card)).await;
    let answer = json!({"call": "answer_edit", "prompt": bot.event().await["prompt"], "text": "b"});
    bot.repeat(48, read("rust")).await;
    bot.ok(about("edit", &card)).await;
    bot.ok(about("frame", &card)).await;
    bot.ok(answer).await;
    chat.advance(400);
    person.ok(about("press", &card)).await;
    let mut answer = json!({"call": "answer_edit", "text": "c"});
    answer["prompt"] = bot.event().await["prompt"].take();
    bot.ok(answer.clone()).await;
    person.ok(about("press", &card)).await;
    answer["prompt"] = bot.event().await["prompt"].take();
    bot.limited(answer, "message_edits", 600).await;
}

#[tokio::test]
async fn activity_changes_once_in_15_seconds() {
    let (chat, mut bot) = start().await;
    let call = json!({"call": "activity", "text": "thinking"});
    assert_window(&chat, &mut bot, call, ("activity", 1, 15_000)).await;
}

#[tokio::test]
async fn a_bot_uploads_2_pictures_in_a_second() {
    let (chat, mut bot) = start().await;
    let call = json!({"call": "upload", "picture": "data:image/svg+xml,<svg/>"});
    assert_window(&chat, &mut bot, call, ("pictures", 2, 1_000)).await;
}

#[tokio::test]
async fn a_person_prompts_3_times_in_a_second_across_all_bots() {
    let chat = Chat::start().await;
    let mut person = chat.connect("people/ann").await;
    assert_window(&chat, &mut person, command("echo"), ("prompts", 3, 1_000)).await;
    person.limited(command("other"), "prompts", 300).await;
    chat.connect("people/ben").await.ok(command("echo")).await;
}

#[tokio::test]
async fn an_answer_spends_only_a_call() {
    let (chat, mut bot) = start().await;
    for (person, private) in [("ann", false), ("ben", true)] {
        chat.card(&mut bot, person, private).await;
    }
    bot.repeat(5, send("rust", "general")).await;
    bot.repeat(45, read("rust")).await;
    chat.card(&mut bot, "cy", false).await;
    assert_eq!(bot.calls_left().await, 500 - 50 - 3);
}

#[tokio::test]
async fn a_frame_of_a_private_card_spends_only_its_edits() {
    let (chat, mut bot) = start().await;
    let (_, card) = chat.card(&mut bot, "ann", true).await;
    bot.repeat(2, about("frame", &card)).await;
    bot.repeat(50, read("rust")).await;
    bot.repeat(2, about("frame", &card)).await;
    bot.limited(about("frame", &card), "message_edits", 1_000).await;
}
