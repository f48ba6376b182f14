// What viewer/src/report/html writes into the page. A label is an index in `labels`.

interface PageData {
  labels: string[];
  timelines: PageTimeline[];
  flames: { name: string; nodes: FlameNode[] }[];
  map: { gpu: string; segments: Tile[][]; smallSegments: number; smallBytes: number; request: number | null };
}

interface PageTimeline {
  name: string;
  /** Whether the places are nanoseconds, and not positions of events. */
  isTime: boolean;
  start: number;
  end: number;
  moment: number;
  failure: number | null;
  capacity: number | null;
  /** The bytes that a level of 1 stands for. */
  unit: number;
  held: number[];
  groupings: { name: string; layers: { label: number; levels: number[] }[] }[];
}

type FlameNode = [parent: number, label: number, bytes: number, blocks: number, isOwn: number];
type Tile = [bytes: number, freeBytes: number, blocks: number, category?: number, largest?: number];
