//! The chat example with its own configs, over real WebSockets and on a manual clock.

#[path = "../../../../examples/chat/service/mod.rs"]
mod service;

mod lines;
mod table;

use std::{collections::VecDeque, net::SocketAddr, time::Duration};

use axum::serve::ListenerExt;
use didbot_serve::write_meter::{Config, ManualClock, WriteMeter};
use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream, connect_async, tungstenite::Message};

use crate::harness::app::ms;

struct Chat {
    address: SocketAddr,
    clock: ManualClock,
    bots: WriteMeter,
}

impl Chat {
    async fn start() -> Self {
        let clock = ManualClock::new();
        let [bots, people] = ["chat", "chat-people"].map(|name| {
            let config = Config::load(format!("../config/{name}.toml")).unwrap();
            WriteMeter::builder(&config).clock(clock.clone()).build().unwrap()
        });
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let listener = listener.tap_io(|stream| stream.set_nodelay(true).unwrap());
        tokio::spawn(axum::serve(listener, service::router(bots.clone(), people)).into_future());
        Self { address, clock, bots }
    }

    async fn connect(&self, path: &str) -> Line {
        Line::connect(&format!("ws://{}/{path}", self.address)).await
    }

    fn advance(&self, millis: u64) {
        self.clock.advance(ms(millis));
    }

    /// A command by a new person, answered by `bot`, which is called "echo". Gives the card.
    async fn card(&self, bot: &mut Line, person: &str, private: bool) -> (Line, Value) {
        let mut person = self.connect(&format!("people/{person}")).await;
        person.ok(command("echo")).await;
        let prompt = bot.event().await["prompt"].take();
        let answer = json!({"call": "answer", "prompt": prompt, "text": "a", "private": private});
        (person, bot.ok(answer).await["message"].take())
    }
}

struct Line {
    socket: WebSocketStream<MaybeTlsStream<TcpStream>>,
    ready: Value,
    events: VecDeque<Value>,
}

impl Line {
    async fn connect(url: &str) -> Self {
        let (socket, _) = connect_async(url).await.unwrap();
        let mut line = Self { socket, ready: Value::Null, events: VecDeque::new() };
        line.ready = line.next().await;
        line
    }

    async fn next(&mut self) -> Value {
        let message = tokio::time::timeout(Duration::from_secs(60), self.socket.next()).await;
        serde_json::from_slice(&message.unwrap().unwrap().unwrap().into_data()).unwrap()
    }

    async fn event(&mut self) -> Value {
        match self.events.pop_front() {
            Some(event) => event,
            None => self.next().await,
        }
    }

    async fn call(&mut self, call: impl ToString) -> Value {
        self.socket.send(Message::text(call.to_string())).await.unwrap();
        loop {
            match self.next().await {
                reply if reply.get("id").is_some() => return reply,
                event => self.events.push_back(event),
            }
        }
    }

    async fn ok(&mut self, call: Value) -> Value {
        let reply = self.call(&call).await;
        assert_eq!(reply["type"], "ok", "{call}: {reply}");
        reply
    }

    async fn repeat(&mut self, times: usize, call: Value) {
        for _ in 0..times {
            self.ok(call.clone()).await;
        }
    }

    async fn limited(&mut self, call: Value, limit: &str, wait: u64) {
        let expected = json!({"type": "limited", "id": call["id"], "limit": limit, "wait": wait});
        assert_eq!(self.call(&call).await, expected, "{call}");
    }

    /// Spends all the calls that the line has left, and counts them.
    async fn calls_left(&mut self) -> usize {
        for count in 0..10_000 {
            if self.call("nonsense").await["limit"] == "calls" {
                return count;
            }
        }
        panic!("its calls never ran out");
    }
}

fn send(server: &str, channel: &str) -> Value {
    json!({"call": "send", "server": server, "channel": channel, "text": "hello"})
}

fn read(server: &str) -> Value {
    json!({"call": "read", "server": server, "channel": "general"})
}

fn command(bot: &str) -> Value {
    json!({"call": "command", "bot": bot, "server": "rust", "channel": "general", "text": "/roll"})
}

fn about(call: &str, message: &Value) -> Value {
    json!({"call": call, "message": message, "text": "new", "emoji": "+1"})
}
