//! The events of a DeepSeek Harness log, as ours.

use std::collections::HashSet;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::upstream_file::decompress;
use super::{ImportError, flag, parse, text};
use crate::event::{
    CancelCause, EndReason, Finish, HistoryEdit, Replacement, Reply, StepNumber, StepStart,
    ToolOutcome, ToolReturned, TurnEnd, TurnStart,
};
use crate::store::TornRecord;
use crate::{
    Block, ErrorCode, Failure, Image, Log, LogEvent, Message, Record, RequestId, Role,
    SessionHeader, SessionId, Source, ToolCall, ToolResult, Usage,
};

/// Reads a DeepSeek Harness `session.jsonl` or `session.jsonl.zstd` as the log of the session `id`.
/// Needs the `import` feature.
///
/// Its turns, steps, messages and calls become ours, and derive the same history. Every other event is
/// kept under its type with `upstream/` before it. Its preset is not kept, and its images become
/// [missing](Image::Missing), since their bytes are not in the file. Of a torn end, the
/// whole lines are kept, and [`Log::torn`] says what was not.
///
/// # Errors
/// If the file is damaged, of another version, or over 1 GiB once it is decompressed.
pub fn deepseek_harness(file: &[u8], id: SessionId) -> Result<Log, ImportError> {
    let file = decompress(file)?;
    let file = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&file);
    if file.starts_with(b"\xff\xfe") || file.starts_with(b"\xfe\xff") {
        return Err(ImportError::new("the file", "it is UTF-16; save it as UTF-8"));
    }
    // A crash can leave zeros where the last write should be.
    let end = file.iter().rposition(|byte| *byte != 0 && !byte.is_ascii_whitespace());
    let lines = file[..end.map_or(0, |last| last + 1)].split(|byte| *byte == b'\n');
    let mut lines = (1..).zip(lines).filter(|(_, line)| !line.trim_ascii().is_empty()).peekable();
    let mut importer = None;
    while let Some((number, line)) = lines.next() {
        let read = match (parse(line), &mut importer) {
            (Err(error), Some(Importer { log, .. }))
                if error.is_eof() && lines.peek().is_none() =>
            {
                let place = format!("line {number}");
                log.torn = Some(Arc::new(TornRecord { place, bytes: line.len() as u64 }));
                break;
            }
            (Err(error), _) => Err(error.to_string().replace(" at line 1 column ", " at column ")),
            (Ok(header), None) => {
                Importer::new(&header, id.clone()).map(|new| importer = Some(new))
            }
            (Ok(event), Some(importer)) => importer.read(event),
        };
        read.map_err(|why| ImportError::new(format_args!("line {number}"), why))?;
    }
    importer.map(|importer| importer.log).ok_or_else(|| ImportError::new("the file", "it is empty"))
}

struct Importer {
    log: Log,
    /// The number of its next event. A packed row counts for each of its members.
    seq: u64,
    /// Its numbers of the messages that the model sees, and whether each is in our history: an empty
    /// reply is not.
    surface: Vec<(u64, bool)>,
}

impl Importer {
    fn new(header: &Value, id: SessionId) -> Result<Self, String> {
        if header["type"] != "session" {
            return Err("this is not the header of a DeepSeek Harness session".into());
        }
        if header["version"] != 0 {
            return Err(format!("its version is {}, and only 0 can be read", header["version"]));
        }
        let mut ours = SessionHeader::new(id);
        ours.created_at = header["createdAt"].as_u64().unwrap_or(0);
        ours.cwd = header["cwd"].as_str().map(Into::into);
        Ok(Self { log: Log::new(ours), seq: 0, surface: Vec::new() })
    }

    fn read(&mut self, row: Value) -> Result<(), String> {
        let (kind, data) = (text(&row, "type")?, &row["data"]);
        let field = |plain, packed| row.get(plain).or(row.get(packed));
        if field("seq", "seq0").is_some_and(|seq| *seq != self.seq) {
            return Err(format!(
                "an event is missing or repeated: the next number is {}",
                self.seq
            ));
        }
        let event = match kind {
            "session" => return Err("a second session starts here; import each on its own".into()),
            "user/message" | "assistant/message" | "tool/result" => {
                self.surface_event(kind, &row)?
            }
            _ if row.get("surfaceOp").or(row.get("sourceEventSeqs")).is_some() => {
                return Err(format!("`{kind}` is not a message, and can't change the history"));
            }
            _ => plain_event(kind, data)?,
        };
        self.seq += members(kind, data)?;
        let time = field("time", "time0").and_then(Value::as_u64).unwrap_or(0);
        self.log
            .push(Record { seq: self.log.len(), time, event })
            .map_err(|error| error.to_string())
    }

    fn surface_event(&mut self, kind: &str, row: &Value) -> Result<LogEvent, String> {
        let data = &row["data"];
        let message = message(if kind == "user/message" { data } else { &data["message"] })?;
        if (message.role == Role::Assistant) != (kind == "assistant/message") {
            return Err(format!("its role doesn't fit `{kind}`"));
        }
        let visible = message.role == Role::User || !message.content.is_empty();
        let sources = Option::<Vec<u64>>::deserialize(&row["sourceEventSeqs"])
            .map_err(|error| format!("`sourceEventSeqs`: {error}"))?;
        if kind != "assistant/message" && sources.as_ref().is_some_and(Vec::is_empty) {
            return Err("only a reply's `sourceEventSeqs` may be empty".into());
        }
        let distinct: HashSet<_> = sources.iter().flatten().copied().collect();
        if distinct.len() != sources.map_or(0, |all| all.len())
            || distinct.iter().any(|seq| *seq >= self.seq)
        {
            return Err("`sourceEventSeqs` must list distinct earlier events".into());
        }
        let operation = &row["surfaceOp"];
        if operation == "append" {
            self.surface.push((self.seq, visible));
            return self.appended(kind, data, message);
        }
        let position = |end: &str| self.surface.iter().position(|(seq, _)| operation[end] == *seq);
        let ends = position("start")
            .zip(position("end"))
            .filter(|(start, end)| operation["op"] == "replace" && start <= end);
        let (start, end) =
            ends.ok_or("`surfaceOp` is neither `append` nor a range of the history")?;
        let before = self.surface[..start].iter().filter(|(_, visible)| *visible).count();
        let removed: Vec<_> = self.surface.splice(start..=end, [(self.seq, visible)]).collect();
        if removed.iter().any(|(seq, _)| !distinct.contains(seq)) {
            return Err("`sourceEventSeqs` leaves out an event that is replaced".into());
        }
        let range = before..before + removed.iter().filter(|(_, visible)| *visible).count();
        if kind == "tool/result" {
            let call = |message: &Message| {
                message.tool_result().map(|it| (it.tool_call_id.clone(), it.is_error))
            };
            let old = self.log.history().get(before).filter(|_| start == end && !range.is_empty());
            if old.and_then(|old| call(old)).is_none_or(|old| Some(old) != call(&message)) {
                return Err("a tool result may replace only the content of one tool result".into());
            }
        }
        let messages = visible.then(|| Arc::new(message)).into_iter().collect();
        let replacements = vec![Replacement { range, messages }];
        Ok(LogEvent::HistoryEdit(HistoryEdit { by: "upstream".into(), replacements }))
    }

    fn appended(&self, kind: &str, data: &Value, message: Message) -> Result<LogEvent, String> {
        Ok(match kind {
            "user/message" => message.into(),
            "assistant/message" => {
                let finish = match message.tool_calls().next() {
                    Some(_) => Finish::ToolCalls,
                    None if data["interrupted"] == true => Finish::Interrupted,
                    None => Finish::Stop,
                };
                let request = RequestId::Step(self.log.len());
                LogEvent::AssistantMessage(Box::new(Reply::new(
                    request,
                    message,
                    finish,
                    usage(&data["usage"]),
                )))
            }
            _ => {
                let result = message.tool_result().ok_or("it holds no tool result")?;
                let error =
                    ErrorCode::deserialize(&data["error"]["code"]).unwrap_or(ErrorCode::ToolFailed);
                let mut returned =
                    ToolReturned::from(ToolOutcome::failed(result.tool_call_id.clone(), error, ""));
                returned.error.take_if(|_| !result.is_error);
                (returned.meta, returned.message) = (data["meta"].clone(), Arc::new(message));
                LogEvent::ToolResult(returned)
            }
        })
    }
}

/// How many events a row stands for.
fn members(kind: &str, data: &Value) -> Result<u64, String> {
    let list = match kind {
        "text-chunks" | "reasoning-chunks" => "texts",
        "tool-call-chunks" => "args",
        _ => return Ok(1),
    };
    let all = |field: &str, fits: fn(&Value) -> bool| {
        data[field].as_array().is_some_and(|items| items.iter().all(fits))
    };
    if !all(list, Value::is_string) || !all("dt", Value::is_number) {
        return Err(format!("`{list}` must list strings, and `dt` numbers"));
    }
    let len = |field: &str| data[field].as_array().map(Vec::len);
    let members = len(list).filter(|members| len("dt").is_some_and(|gaps| gaps + 1 == *members));
    members.map(|members| members as u64).ok_or_else(|| format!("`dt` doesn't fit `{list}`"))
}

fn plain_event(kind: &str, data: &Value) -> Result<LogEvent, String> {
    let turn = || u32::deserialize(&data["turn"]).map_err(|error| format!("`turn`: {error}"));
    let step = || StepNumber::deserialize(data).map_err(|error| error.to_string());
    Ok(match kind {
        "turn/start" => LogEvent::TurnStart(TurnStart {
            turn: turn()?,
            loop_name: "upstream".into(),
            loop_version: 0,
            prompt: None,
        }),
        "turn/end" => {
            LogEvent::TurnEnd(TurnEnd { turn: turn()?, reason: end_reason(&data["reason"])? })
        }
        "step/start" => {
            let StepNumber { turn, step } = step()?;
            LogEvent::StepStart(StepStart { turn, step, inputs: 0 })
        }
        "step/end" => LogEvent::StepEnd(step()?),
        "tool/call" => LogEvent::ToolCall(tool_call(data, "callId")?.into()),
        _ => LogEvent::from_data(&format!("upstream/{kind}"), data)
            .map_err(|error| error.to_string())?,
    })
}

fn end_reason(reason: &Value) -> Result<EndReason, String> {
    Ok(match text(reason, "kind")? {
        "completed" => EndReason::Completed,
        "blocked" => EndReason::Blocked { reason: String::new() },
        "max-tokens" => EndReason::MaxTokens,
        "aborted" => {
            let cause =
                CancelCause::deserialize(&reason["reason"]["kind"]).unwrap_or(CancelCause::User);
            EndReason::Cancelled { cause }
        }
        "error" => EndReason::Error {
            failure: Failure::deserialize(&reason["error"]).map_err(|error| error.to_string())?,
        },
        _ => EndReason::Interrupted,
    })
}

fn tool_call(value: &Value, id: &str) -> Result<ToolCall, String> {
    let (name, arguments) = (text(value, "name")?.into(), text(value, "arguments")?.into());
    Ok(ToolCall { id: text(value, id)?.into(), name, arguments })
}

/// Its count of input leaves out what was cached, and ours includes it.
fn usage(theirs: &Value) -> Usage {
    let mut usage = Usage::deserialize(theirs).unwrap_or_default();
    let cached = [usage.cache_read_tokens, usage.cache_write_tokens].into_iter().flatten();
    usage.input_tokens = usage.input_tokens.map(|input| cached.fold(input, u64::saturating_add));
    usage
}

fn message(theirs: &Value) -> Result<Message, String> {
    let old = "its messages have no ids; open it in DeepSeek Harness once, which upgrades it";
    let (id, source) = (theirs["id"].as_str().ok_or(old)?, &theirs["source"]);
    let source = match text(source, "kind")? {
        "user" => Source::User,
        "tool" => Source::Tool,
        "model" => {
            let name = format!("{}/{}", text(source, "provider")?, text(source, "model")?);
            name.parse().map_or(Source::Imported, |model| Source::Model { model })
        }
        kind => Source::Plugin { plugin: source["plugin"].as_str().unwrap_or(kind).into() },
    };
    let role = Role::deserialize(&theirs["role"]).map_err(|error| error.to_string())?;
    Ok(Message { id: id.into(), ..Message::new(role, source, blocks(theirs)?) })
}

fn blocks(holder: &Value) -> Result<Vec<Block>, String> {
    let block = |theirs: &Value| {
        Ok(match text(theirs, "type")? {
            "text" => text(theirs, "text")?.into(),
            "reasoning" => Block::Reasoning { text: text(theirs, "text")?.into() },
            "image" => {
                Image::Missing { missing: text(&theirs["attachment"], "attachmentId")?.into() }
                    .into()
            }
            "tool-call" => Block::ToolCall(tool_call(theirs, "id")?),
            "tool-result" => Block::ToolResult(ToolResult {
                tool_call_id: text(theirs, "toolCallId")?.into(),
                content: blocks(theirs)?,
                is_error: flag(theirs, "isError")?,
            }),
            other => return Err(format!("it has a block of the unknown type `{other}`")),
        })
    };
    holder["content"].as_array().ok_or("`content` is not an array")?.iter().map(block).collect()
}
