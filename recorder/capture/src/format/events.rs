//! The payload of an events chunk.
//!
//! It has four columns: shapes, bodies, times and durations. Times are noise; apart from them, the
//! steps of a loop are the same bytes again, which LZ4 reduces to almost nothing.

use super::varint;
use crate::raw::{MAX_VALUES, RawEvent, Shape};
use crate::record::TIME_UNIT;
use crate::ring::DURATION_UNIT;
use crate::{ContextId, Event, StackId, ThreadId};
use rustc_hash::FxHashMap;

pub const MAX_CHUNK_EVENTS: u32 = 1 << 16;

/// A shape in few words, which are quicker to hash and compare than its many fields.
type ShapeKey = (u64, u64, u64, u64, u32);

#[derive(Default)]
pub struct EventEncoder {
    numbers: FxHashMap<ShapeKey, u32>,
    shapes: Vec<u8>,
    bodies: Vec<u8>,
    times: Vec<u8>,
    durations: Vec<u8>,
    last_address: u64,
    last_time: u64,
    count: u32,
}

impl EventEncoder {
    pub fn count(&self) -> u32 {
        self.count
    }

    /// An event that is earlier than the one before it takes that one's time.
    #[inline]
    pub fn push(&mut self, event: &RawEvent) {
        let next_number = self.numbers.len() as u32;
        let [layout, ids, stream, traits] = event.shape.words();
        let call = u32::from(event.shape.api) << 16 | u32::from(event.shape.status);
        let number =
            *self.numbers.entry((layout, ids, stream, traits, call)).or_insert_with(|| {
                put_shape(&mut self.shapes, &event.shape);
                next_number
            });
        varint::put(&mut self.bodies, number.into());
        for (index, &value) in event.values.iter().take(event.shape.value_count.into()).enumerate()
        {
            let mut stored = value;
            if event.shape.address_mask >> index & 1 == 1 {
                stored = value.wrapping_sub(std::mem::replace(&mut self.last_address, value));
            }
            varint::put_scaled(&mut self.bodies, stored as i64);
        }
        let time = (event.time / TIME_UNIT).max(self.last_time);
        varint::put(&mut self.times, time - std::mem::replace(&mut self.last_time, time));
        varint::put(&mut self.durations, event.duration / DURATION_UNIT);
        self.count += 1;
    }

    /// Returns the payload, and starts an empty one.
    pub fn finish(&mut self) -> Vec<u8> {
        let mut payload = Vec::new();
        for column in [&mut self.shapes, &mut self.bodies, &mut self.times, &mut self.durations] {
            varint::put(&mut payload, column.len() as u64);
            payload.append(column);
        }
        self.numbers.clear();
        (self.last_address, self.last_time, self.count) = (0, 0, 0);
        payload
    }
}

/// Appends a payload's `count` events to `events`. `None` if the payload is not well formed.
pub fn decode_events(mut payload: &[u8], count: u32, events: &mut Vec<Event>) -> Option<()> {
    let mut column = || varint::take_bytes(&mut payload);
    let (mut shape_bytes, mut bodies) = (column()?, column()?);
    let (mut times, mut durations) = (column()?, column()?);
    let mut shapes = Vec::new();
    while !shape_bytes.is_empty() && shapes.len() < MAX_CHUNK_EVENTS as usize {
        shapes.push(take_shape(&mut shape_bytes)?);
    }

    let (mut address, mut time) = (0u64, 0u64);
    events.reserve(count.min(MAX_CHUNK_EVENTS) as usize);
    for _ in 0..count {
        let shape = *shapes.get(varint::take(&mut bodies)? as usize)?;
        let mut values = [0; MAX_VALUES];
        for (index, value) in values.iter_mut().take(shape.value_count.into()).enumerate() {
            *value = varint::take_scaled(&mut bodies)? as u64;
            if shape.address_mask >> index & 1 == 1 {
                address = address.wrapping_add(*value);
                *value = address;
            }
        }
        time = time.checked_add(varint::take(&mut times)?.checked_mul(TIME_UNIT)?)?;
        let duration = varint::take(&mut durations)?.checked_mul(DURATION_UNIT)?;
        events.push(Event::from(&RawEvent { shape, time, duration, values }));
    }
    Some(())
}

fn put_shape(out: &mut Vec<u8>, shape: &Shape) {
    out.extend([shape.tag, shape.value_count, shape.address_mask, shape.device]);
    let ids = [shape.api.into(), shape.status.into(), shape.thread.0, shape.context.0];
    ids.into_iter().for_each(|id| varint::put(out, id.into()));
    for number in [shape.stream, shape.traits, shape.stack.0.into()] {
        varint::put(out, number);
    }
}

fn take_shape(input: &mut &[u8]) -> Option<Shape> {
    let &[tag, value_count, address_mask, device] = input.split_off(..4)? else { return None };
    let mut number = || varint::take(input);
    let shape = Shape {
        tag,
        value_count,
        address_mask,
        device,
        api: number()? as u16,
        status: number()? as u16,
        thread: ThreadId(number()? as u32),
        context: ContextId(number()? as u32),
        stream: number()?,
        traits: number()?,
        stack: StackId(number()? as u32),
    };
    (usize::from(value_count) <= MAX_VALUES).then_some(shape)
}
