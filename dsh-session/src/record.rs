//! An event with its place in the log, and its JSON form.

use std::borrow::Cow;

use serde::de::Error;
use serde::ser::SerializeStruct;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

use crate::LogEvent;

/// One logged event. In JSON: `{"seq": 0, "time": 0, "type": "turn/start", "data": {…}}`.
#[derive(Debug, Clone, PartialEq)]
pub struct Record {
    /// Its position, counted from 0 without gaps.
    pub seq: u64,
    /// When it was appended, in Unix milliseconds.
    pub time: u64,
    /// What happened.
    pub event: LogEvent,
}

impl Serialize for Record {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut record = serializer.serialize_struct("Record", 4)?;
        record.serialize_field("seq", &self.seq)?;
        record.serialize_field("time", &self.time)?;
        record.serialize_field("type", self.event.kind())?;
        self.event.serialize_data(&mut record)?;
        record.end()
    }
}

impl<'de> Deserialize<'de> for Record {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Envelope<'a> {
            seq: u64,
            time: u64,
            #[serde(rename = "type", borrow)]
            kind: Cow<'a, str>,
            data: Box<RawValue>,
        }
        let Envelope { seq, time, kind, data } = Envelope::deserialize(deserializer)?;
        let event = LogEvent::from_data(&kind, data)
            .map_err(|error| D::Error::custom(format_args!("in the data of `{kind}`: {error}")))?;
        Ok(Self { seq, time, event })
    }
}
