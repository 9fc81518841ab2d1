//! What a caller sees on its line.

use didbot_serve::write_meter::Budget;
use serde::Deserialize;
use serde_json::json;

use super::{Chat, about, command, read, send};
use crate::harness::app::account;

#[tokio::test]
async fn the_greeting_tells_the_budget() {
    let chat = Chat::start().await;
    let ready = chat.connect("bots/echo").await.ready;
    assert_eq!(ready["type"], "ready");
    let told = Budget::deserialize(&ready["budget"]).unwrap();
    assert_eq!(told, chat.bots.budget(&account("echo")).await);
    assert_eq!(chat.connect("people/ann").await.ready["budget"]["windows"]["prompts"]["limit"], 3);
}

#[tokio::test]
async fn two_lines_share_the_windows_but_not_the_calls() {
    let chat = Chat::start().await;
    let (mut one, mut two) = (chat.connect("bots/echo").await, chat.connect("bots/echo").await);
    one.repeat(3, send("rust", "general")).await;
    two.repeat(2, send("rust", "general")).await;
    one.limited(send("rust", "general"), "channel_lines", 1_000).await;
    two.limited(send("rust", "general"), "channel_lines", 1_000).await;
    assert_eq!((one.calls_left().await, two.calls_left().await), (496, 497));
}

#[tokio::test]
async fn a_limited_call_spends_one_call_and_nothing_else() {
    let chat = Chat::start().await;
    let mut bot = chat.connect("bots/echo").await;
    bot.repeat(5, send("rust", "general")).await;
    let mut sixth = send("rust", "general");
    sixth["id"] = "sixth".into();
    bot.limited(sixth, "channel_lines", 1_000).await;

    assert_eq!(bot.ok(read("rust")).await["messages"].as_array().unwrap().len(), 5);
    bot.repeat(44, read("rust")).await;
    assert_eq!(bot.calls_left().await, 500 - 50 - 1);
    assert_eq!(chat.connect("bots/echo").await.ready, bot.ready, "no op or byte is spent");
}

#[tokio::test]
async fn a_faulty_call_spends_one_call_and_nothing_else() {
    let chat = Chat::start().await;
    let (mut bot, mut other) = (chat.connect("bots/echo").await, chat.connect("bots/other").await);
    let theirs = other.ok(send("rust", "general")).await["message"].take();
    for call in [about("edit", &theirs), json!({"call": "send"}), command("other"), json!([])] {
        assert_eq!(bot.call(&call).await["type"], "error", "{call}");
    }
    bot.repeat(50, read("rust")).await;
    assert_eq!(bot.calls_left().await, 500 - 50 - 4);
}

#[tokio::test]
async fn a_persons_fourth_press_in_a_second_never_reaches_the_bot() {
    let chat = Chat::start().await;
    let mut bot = chat.connect("bots/echo").await;
    let (mut person, card) = chat.card(&mut bot, "ann", false).await;
    let press = |button: &str| json!({"call": "press", "message": card, "text": button});
    chat.advance(1_000);
    for button in ["first", "second", "third"] {
        person.ok(press(button)).await;
    }
    person.limited(press("fourth"), "prompts", 1_000).await;
    chat.advance(1_000);
    person.ok(press("fifth")).await;

    for button in ["first", "second", "third", "fifth"] {
        assert_eq!(bot.event().await["text"], button);
    }
}

#[tokio::test]
async fn a_private_card_reaches_only_its_person() {
    let chat = Chat::start().await;
    let (mut bot, mut ben) = (chat.connect("bots/echo").await, chat.connect("people/ben").await);
    let (mut ann, card) = chat.card(&mut bot, "ann", true).await;
    let public = bot.ok(send("rust", "general")).await["message"].take();
    assert_eq!(ann.event().await["message"], card);
    assert_eq!(ben.event().await["message"], public);
    assert_eq!(ben.call(about("press", &card)).await["type"], "error");
}
