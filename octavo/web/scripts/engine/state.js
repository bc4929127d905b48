// The engine's state, built by applying its events in order. It does not touch the DOM, and reads
// no clock: callers pass the time, so that a replay can use it too.

import { asCount, asList, asRecord, asText } from "../lib/coerce.js";
import { History } from "./history.js";
import { MAX_BLOCKS, readDeployments, readFinish, readGenerator, readIncident } from "./payloads.js";
import { readState, readTables, readWork } from "./payloads.js";

export const BLOCK_STATES = ["free", "used", "shared", "cached"];

const LETTERS = BLOCK_STATES.map((name) => name[0]);
const MAX = { generators: 256, finished: 200, incidents: 50, texts: 4096, characters: 240 };

export class EngineState {
  now = 0; // seconds, on the clock of `apply`
  textSerial = 0; // grows when a request's text does
  #serial = 0;

  constructor() {
    this.reset();
  }

  reset() {
    this.deployments = [];
    this.generators = new Map(); // by replica
    this.texts = new Map(); // the end of each request's first choice
    this.finished = []; // the latest first, as are the incidents
    this.incidents = [];
    this.history = new History();
    this.timestamp = 0;
  }

  apply(event, at) {
    const { type, step, timestamp, payload: given } = asRecord(event);
    const payload = asRecord(given);
    this.timestamp = asCount(timestamp) || this.timestamp;
    switch (type) {
      case "snapshot":
        this.generators.clear();
        for (const each of asList(payload.generators, MAX.generators)) this.#add(asRecord(each));
        this.deployments = readDeployments(payload.deployments);
        break;
      case "deployments":
        this.deployments = readDeployments(payload.deployments);
        break;
      case "generator":
        this.#add(payload);
        break;
      case "gone":
        if (this.generators.delete(asText(payload.replica))) this.#note(type, payload);
        break;
      case "step":
        this.history.addWork(readWork(payload), at);
        this.#advance(payload, asCount(step));
        break;
      case "preempt":
      case "failover":
        this.#note(type, payload);
        break;
      case "text":
        if (!payload.index) this.#write(asText(payload.request), asText(payload.text, Infinity));
        break;
      case "finish":
        this.#keep("finished", readFinish(payload));
        this.history.addFinish(this.finished[0], at);
        this.texts.delete(this.finished[0].request);
    }
  }

  #add(payload) {
    const generator = readGenerator(payload);
    if (this.generators.size >= MAX.generators && !this.generators.has(generator.replica)) return;
    const letters = asText(payload.map, MAX_BLOCKS);
    const map = new Uint8Array(letters.length); // indices of BLOCK_STATES
    for (let i = 0; i < map.length; i++) map[i] = Math.max(LETTERS.indexOf(letters[i]), 0);
    Object.assign(generator, { map, tables: new Map(), serial: ++this.#serial });
    updateTables(generator, payload.tables);
    this.generators.set(generator.replica, generator);
  }

  #advance(payload, step) {
    const generator = this.generators.get(asText(payload.replica));
    if (!generator) return;
    Object.assign(generator, readState(payload), { step, serial: ++this.#serial });
    LETTERS.forEach((letter, code) => {
      for (const block of asList(asRecord(payload.changes)[letter], MAX_BLOCKS)) {
        if (Number.isInteger(block)) generator.map[block] = code; // out of range, it is dropped
      }
    });
    updateTables(generator, payload.tables);
  }

  #write(request, text) {
    this.textSerial++;
    this.texts.set(request, ((this.texts.get(request) ?? "") + text).slice(-MAX.characters));
    if (this.texts.size > MAX.texts) this.texts.delete(this.texts.keys().next().value);
  }

  #note(type, payload) {
    this.#keep("incidents", { type, ...readIncident(payload) });
  }

  #keep(list, entry) {
    const stamped = { ...entry, timestamp: this.timestamp, serial: ++this.#serial };
    if (this[list].unshift(stamped) > MAX[list]) this[list].pop();
  }
}

function updateTables(generator, changes) {
  const tables = new Map(generator.running.map(({ id }) => [id, generator.tables.get(id) ?? []]));
  for (const [id, { from, blocks }] of readTables(changes)) {
    if (tables.has(id)) tables.set(id, tables.get(id).slice(0, from).concat(blocks));
  }
  generator.tables = tables;
}
