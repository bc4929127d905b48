// Reads the event payloads of docs/reference/events.md. Whatever comes in, the result has these types and bounds.

import { asCount, asList, asRecord, asText } from "../lib/coerce.js";

const MAX_TABLE_LENGTH = 1 << 17;

export const MAX_BLOCKS = 1 << 22;

/** Returns a reader of records with these fields, each made by its own reader. */
function shape(readers) {
  const fields = Object.entries(readers);
  return (value) => {
    const [given, read] = [asRecord(value), {}];
    for (const [name, reader] of fields) read[name] = reader(given[name]);
    return read;
  };
}

const all = (reader, names) => Object.fromEntries(names.split(" ").map((name) => [name, reader]));
const listOf = (reader, max) => (value) => asList(value, max).map(reader);
const entriesOf = (reader, max) => (value) =>
  Object.entries(Array.isArray(value) ? {} : asRecord(value))
    .slice(0, max)
    .map(([key, each]) => [asText(key), reader(each)]);

function tableChange(value) {
  const [from, blocks] = asList(value, 2);
  const isBlock = (block) => Number.isInteger(block) && block >= 0 && block < MAX_BLOCKS;
  return { from: Math.floor(asCount(from)), blocks: asList(blocks, MAX_TABLE_LENGTH).filter(isBlock) };
}

const sequence = shape({
  ...all(asText, "id request"),
  ...all(asCount, "prompt_tokens cached_tokens computed_tokens generated_tokens preemptions"),
});

const state = {
  replica: asText,
  blocks: shape(all(asCount, "total free used shared cached")),
  ...all(asCount, "preemptions waiting_count"),
  running: listOf(sequence, 4096),
  waiting: listOf(sequence, 64),
};

export const readState = shape(state);
export const readTables = entriesOf(tableChange, 4096);
export const readWork = shape(all(asCount, "seconds prompt_tokens generated_tokens"));

export const readGenerator = shape({
  ...state,
  ...all(asText, "deployment model device backend"),
  ...all(asCount, "block_size max_num_seqs step"),
});

export const readDeployments = listOf(
  shape({ ...all(asText, "name kind model status"), replicas: entriesOf(asCount, 8) }),
  128,
);

export const readIncident = shape({
  ...all(asText, "replica request"),
  ...all(asCount, "computed_tokens generated_tokens"),
});

export const readFinish = shape({
  ...all(asText, "request model replica finish_reason"),
  ...all(asCount, "prompt_tokens cached_tokens completion_tokens preemptions failovers"),
  seconds: shape(all(asCount, "tokenize route queue prefill decode detokenize first_token total")),
});
