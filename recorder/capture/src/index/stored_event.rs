//! An event within a summary, as the numbers of its raw form.

use crate::raw::{MAX_VALUES, RawEvent, Shape};
use crate::{ContextId, Event, StackId, ThreadId};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

type Numbers = ([u8; 2], [u16; 2], (ThreadId, StackId, ContextId), [u64; 4], [u64; MAX_VALUES]);

impl Serialize for Event {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let RawEvent { shape, time, duration, values } = self.into();
        let Shape { tag, device, api, status, thread, stack, context, stream, traits, .. } = shape;
        let words = [stream, traits, time, duration];
        let numbers: Numbers =
            ([tag, device], [api, status], (thread, stack, context), words, values);
        numbers.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Event {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let ([tag, device], [api, status], (thread, stack, context), words, values) =
            Numbers::deserialize(deserializer)?;
        let [stream, traits, time, duration] = words;
        #[rustfmt::skip]
        let shape = Shape {
            tag, device, api, status, thread, stack, context, stream, traits, ..Shape::default()
        };
        Ok(Self::from(&RawEvent { shape, time, duration, values }))
    }
}
