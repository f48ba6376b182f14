"""Reads a trace with Perfetto's own message definitions, and prints what each track holds as JSON."""

import json
import sys
from pathlib import Path

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent

trace = Trace.FromString(Path(sys.argv[1]).read_bytes())
size = trace.ByteSize()
trace.DiscardUnknownFields()
assert trace.ByteSize() == size, "a field is not Perfetto's"

tracks, found, last_time, open_slices = {}, {}, {}, set()
for packet in trace.packet:
    assert packet.trusted_packet_sequence_id
    if packet.HasField("track_descriptor"):
        assert packet.track_descriptor.uuid not in tracks
        tracks[packet.track_descriptor.uuid] = packet.track_descriptor
        continue
    event = packet.track_event
    track = tracks[event.track_uuid]
    assert packet.timestamp >= last_time.get(track.uuid, 0)
    last_time[track.uuid] = packet.timestamp
    assert track.HasField("counter") == (event.type == TrackEvent.TYPE_COUNTER)
    assert (track.uuid in open_slices) == (event.type == TrackEvent.TYPE_SLICE_END)
    if event.type in (TrackEvent.TYPE_SLICE_BEGIN, TrackEvent.TYPE_SLICE_END):
        open_slices ^= {track.uuid}
    if event.type != TrackEvent.TYPE_SLICE_END:
        process = found.setdefault(tracks[track.parent_uuid].process.pid, {})
        process.setdefault(track.name.split(" of ")[0], []).append(event.name or event.counter_value)
assert not open_slices
print(json.dumps(list(found.values())))
