//! The chat itself, which knows the scopes of a call but none of the limits.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use didbot_serve::write_meter::Call;
use serde_json::{Value, json};
use tokio::sync::broadcast::{Receiver, Sender};

use super::protocol::{Action, Event, Place, Request, Role};

/// So many of the newest messages, prompts and events are kept.
const KEPT: usize = 4_096;
/// The most messages in the reply to a `read`.
const PAGE: usize = 20;

pub(super) struct Board {
    messages: BTreeMap<u64, Message>,
    prompts: BTreeMap<u64, Prompt>,
    last_number: u64,
    events: Sender<Event>,
}

struct Message {
    bot: String,
    place: Place,
    text: String,
    /// The one person who sees it, if it is a private card.
    private_to: Option<String>,
}

/// A person's command or press that its bot has yet to answer.
struct Prompt {
    bot: String,
    person: String,
    place: Place,
    pressed: Option<u64>,
}

impl Default for Board {
    fn default() -> Self {
        let (messages, prompts) = Default::default();
        Self { messages, prompts, last_number: 0, events: Sender::new(KEPT) }
    }
}

impl Board {
    pub(super) fn subscribe(&self) -> Receiver<Event> {
        self.events.subscribe()
    }

    /// A message's server is looked up, because a bot could lie to get around its window.
    pub(super) fn price(&self, Request { route, action }: &Request) -> Call {
        let call = Call::new(route);
        let about = |call: Call, number: u64| {
            let call = call.with_scope("message", number.to_string());
            match self.messages.get(&number).filter(|message| message.private_to.is_none()) {
                Some(message) => call.with_scope("server", &message.place.server),
                None => call,
            }
        };
        match action {
            Action::Send { place, .. } | Action::Read(place) => call
                .with_scope("server", &place.server)
                .with_scope("channel", json!(place).to_string()),
            Action::Moderate { server, .. } => call.with_scope("server", server),
            Action::Edit { message, .. }
            | Action::Delete { message }
            | Action::React { message, .. } => about(call, *message),
            Action::AnswerEdit { prompt, .. } => {
                let card = self.prompts.get(prompt).and_then(|prompt| prompt.pressed);
                card.into_iter().fold(call, about)
            }
            _ => call,
        }
    }

    /// Carries out a call by `name`, and gives the fields of its `ok`.
    pub(super) fn apply(&mut self, name: &str, request: Request) -> Result<Value> {
        match request.action {
            Action::Send { place, text } => {
                return Ok(self.post(Message { bot: name.into(), place, text, private_to: None }));
            }
            Action::Read(place) => {
                let found = self.messages.iter().filter(|(_, it)| it.place == place);
                let public = found.filter(|(_, it)| it.private_to.is_none());
                let newest = public.rev().take(PAGE);
                let messages: Vec<_> = newest.map(|(number, it)| it.json(*number)).collect();
                return Ok(json!({"messages": messages}));
            }
            Action::Edit { message, text } => self.edit(name, message, text)?,
            Action::Delete { message } => {
                let only = self.message(message, |message| message.bot == name)?.private_to.take();
                self.messages.remove(&message);
                self.tell(Role::People, only, json!({"type": "deleted", "message": message}));
            }
            Action::React { message, emoji } => {
                self.message(message, |message| message.private_to.is_none())?;
                let json =
                    json!({"type": "reaction", "bot": name, "message": message, "emoji": emoji});
                self.tell(Role::People, None, json);
            }
            Action::Moderate { server, person } => {
                self.prompts
                    .retain(|_, prompt| prompt.person != person || prompt.place.server != server);
            }
            Action::Activity { text } => {
                self.tell(
                    Role::People,
                    None,
                    json!({"type": "activity", "bot": name, "text": text}),
                );
            }
            Action::Upload { picture } => {
                let json = json!({"type": "picture", "bot": name, "picture": picture});
                self.tell(Role::People, None, json);
            }
            Action::Answer { prompt, text, private } => {
                let Prompt { bot, person, place, .. } = self.take_prompt(name, prompt)?;
                let private_to = private.then_some(person);
                return Ok(self.post(Message { bot, place, text, private_to }));
            }
            Action::AnswerEdit { prompt, text } => {
                let card = self.prompts.get(&prompt).and_then(|prompt| prompt.pressed);
                self.edit(name, card.context("there is no such press to answer")?, text)?;
                self.prompts.remove(&prompt);
            }
            Action::Command { bot, place, text } => {
                let prompt = Prompt { bot, person: name.into(), place, pressed: None };
                self.prompt(&request.route, prompt, &text);
            }
            Action::Press { message, text } => {
                let sees =
                    |message: &Message| message.private_to.as_ref().is_none_or(|only| only == name);
                let card = self.message(message, sees)?;
                let (bot, place) = (card.bot.clone(), card.place.clone());
                let prompt = Prompt { bot, person: name.into(), place, pressed: Some(message) };
                self.prompt(&request.route, prompt, &text);
            }
        }
        Ok(json!({}))
    }

    fn post(&mut self, message: Message) -> Value {
        self.last_number += 1;
        self.tell(Role::People, message.private_to.clone(), message.json(self.last_number));
        keep(&mut self.messages, self.last_number, message);
        json!({"message": self.last_number})
    }

    fn edit(&mut self, bot: &str, number: u64, text: String) -> Result<()> {
        let message = self.message(number, |message| message.bot == bot)?;
        message.text = text;
        let (only, json) = (message.private_to.clone(), message.json(number));
        self.tell(Role::People, only, json);
        Ok(())
    }

    fn message(&mut self, number: u64, may: impl Fn(&Message) -> bool) -> Result<&mut Message> {
        self.messages
            .get_mut(&number)
            .filter(|message| may(message))
            .context("there is no such message")
    }

    fn prompt(&mut self, kind: &str, prompt: Prompt, text: &str) {
        self.last_number += 1;
        let json = json!({
            "type": kind, "prompt": self.last_number, "person": prompt.person, "text": text,
        });
        self.tell(Role::Bots, Some(prompt.bot.clone()), json);
        keep(&mut self.prompts, self.last_number, prompt);
    }

    fn take_prompt(&mut self, bot: &str, number: u64) -> Result<Prompt> {
        let taken = self.prompts.extract_if(number..=number, |_, prompt| prompt.bot == bot).next();
        Ok(taken.context("there is no such prompt to answer")?.1)
    }

    fn tell(&self, role: Role, only: Option<String>, json: Value) {
        // It fails only if nobody is connected.
        _ = self.events.send(Event { role, only, json });
    }
}

impl Message {
    fn json(&self, number: u64) -> Value {
        let Self { bot, place: Place { server, channel }, text, .. } = self;
        json!({
            "type": "message", "message": number, "bot": bot, "server": server, "channel": channel,
            "text": text,
        })
    }
}

fn keep<T>(newest: &mut BTreeMap<u64, T>, number: u64, value: T) {
    newest.insert(number, value);
    if newest.len() > KEPT {
        newest.pop_first();
    }
}
