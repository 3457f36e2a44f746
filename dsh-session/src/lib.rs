//! The session log: an append-only list of events, from which all that a model sees is derived.
//!
//! A [`Session`] is the one writer of a log. [`History`] is a snapshot of the messages that the log
//! has produced, and a [`Request`] is a history with a logged header. Only a log can make either, so
//! the one way to change what a model sees is to append.
//!
//! ```
//! use dsh_session::{Message, SessionHeader, Sessions, memory_store, sessions};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> cordis::Result<()> {
//! let root = cordis::Root::tokio();
//! root.plugin(sessions);
//! root.plugin(memory_store);
//! let sessions = root.get::<Sessions>().unwrap();
//!
//! let session = sessions.create(&root, SessionHeader::new("notes".parse()?)).await?;
//! session.append(Message::user("Remember the milk."))?;
//! session.close().await?;
//!
//! let resumed = sessions.open(&root, &"notes".parse()?).await?;
//! assert_eq!(resumed.history().last().unwrap().text(), "Remember the milk.");
//! # Ok(()) }
//! ```

pub mod event;
mod failure;
mod follow;
mod header;
mod history;
mod id;
pub mod import;
mod log;
mod message;
mod money;
mod record;
mod request;
mod session;
mod sessions;
mod shared_list;
pub mod store;
#[cfg(feature = "testing")]
pub mod testing;

pub use event::{CustomEvent, LogEvent};
pub use failure::{ErrorCode, Failure};
pub use follow::{Follower, Update};
pub use header::{ForkPoint, SessionHeader};
pub use history::History;
pub use id::{AskId, CallId, InvalidName, MessageId, ModelName, Owner, SessionId};
pub use log::{Inbox, Log, LogError, OpenCall, OpenTurn, Queued, SessionState};
pub use message::{Block, Image, Message, Opaque, Role, Source, ToolCall, ToolResult};
pub use money::Usd;
pub use record::Record;
pub use request::{Request, RequestHeader, RequestId, Settings, ToolChoice, ToolSchema, Usage};
pub use session::{Appended, Hold, Projection, Session, Transaction};
pub use sessions::{Removed, Sessions, jsonl_store, memory_store, sessions};
