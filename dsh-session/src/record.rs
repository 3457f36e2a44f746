//! An event with its place in the log, and its JSON form.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use serde::de::{DeserializeSeed, Error, IgnoredAny, MapAccess, Visitor};
use serde::ser::SerializeStruct;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

use crate::LogEvent;
use crate::event::Attachment;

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

impl Record {
    /// The same record with no content, if it is an [`Attachment`] that has one. This is what a store
    /// puts in a log.
    pub fn without_content(&self) -> Option<Arc<Self>> {
        let LogEvent::Attachment(attachment) = &self.event else { return None };
        attachment.content.as_ref()?;
        let attachment = Attachment { content: None, ..Attachment::clone(attachment) };
        Some(Arc::new(Self { event: LogEvent::Attachment(attachment.into()), ..*self }))
    }

    pub(crate) fn lacks_content(&self) -> bool {
        matches!(&self.event, LogEvent::Attachment(attachment) if attachment.content.is_none())
    }

    pub(crate) fn serialize_fields<S: SerializeStruct>(&self, to: &mut S) -> Result<(), S::Error> {
        to.serialize_field("seq", &self.seq)?;
        to.serialize_field("time", &self.time)?;
        to.serialize_field("type", self.event.kind())?;
        self.event.serialize_data(to)
    }
}

impl Serialize for Record {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut record = serializer.serialize_struct("Record", 4)?;
        self.serialize_fields(&mut record)?;
        record.end()
    }
}

impl<'de> Deserialize<'de> for Record {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Fields)
    }
}

/// Written by hand so that `data` is parsed once, straight into the type that `type` names.
struct Fields;

#[derive(Deserialize)]
#[serde(field_identifier, rename_all = "lowercase")]
enum Field {
    Seq,
    Time,
    Type,
    Data,
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
struct Kind<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'de> DeserializeSeed<'de> for &Kind<'_> {
    type Value = LogEvent;

    fn deserialize<D: Deserializer<'de>>(self, data: D) -> Result<LogEvent, D::Error> {
        LogEvent::from_data(&self.0, data)
            .map_err(|error| D::Error::custom(format_args!("in the data of `{}`: {error}", self.0)))
    }
}

impl<'de> Visitor<'de> for Fields {
    type Value = Record;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a record")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Record, A::Error> {
        let (mut seq, mut time, mut kind, mut event) = (None, None, None::<Kind<'de>>, None);
        // A tool that sorts keys puts `data` before `type`.
        let mut early = None::<Box<RawValue>>;
        while let Some(field) = map.next_key()? {
            let repeated = match (field, &kind) {
                (Field::Seq, _) => seq.replace(map.next_value()?).is_some(),
                (Field::Time, _) => time.replace(map.next_value()?).is_some(),
                (Field::Type, _) => kind.replace(map.next_value()?).is_some(),
                (Field::Data, None) => early.replace(map.next_value()?).is_some(),
                (Field::Data, Some(kind)) => {
                    event.replace(map.next_value_seed(kind)?).is_some() || early.is_some()
                }
                (Field::Other, _) => map.next_value().map(|IgnoredAny| false)?,
            };
            if repeated {
                return Err(A::Error::custom("a field of the record is given twice"));
            }
        }
        let missing = A::Error::missing_field;
        let kind = kind.ok_or_else(|| missing("type"))?;
        if let Some(data) = early {
            event = Some(kind.deserialize(&*data).map_err(A::Error::custom)?);
        }
        Ok(Record {
            seq: seq.ok_or_else(|| missing("seq"))?,
            time: time.ok_or_else(|| missing("time"))?,
            event: event.ok_or_else(|| missing("data"))?,
        })
    }
}
