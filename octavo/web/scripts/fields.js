// Reads the payloads of docs/reference/events.md. Whatever comes in, what goes out has these types and bounds.

const LONGEST_TABLE = 1 << 17;

export const LARGEST_POOL = 1 << 22;

export const asCount = (value) => (typeof value === "number" && value > 0 ? Math.min(value, 1e12) : 0);
export const asText = (value, most = 200) => (typeof value === "string" ? value.slice(0, most) : "");
export const asList = (value, most) => (Array.isArray(value) ? value.slice(0, most) : []);
export const asRecord = (value) => (value && typeof value === "object" ? value : {});

/** Gives a reader of records with these fields, each made by its own reader. */
function shape(readers) {
  const fields = Object.entries(readers);
  return (value) => {
    const [given, read] = [asRecord(value), {}];
    for (const [name, reader] of fields) read[name] = reader(given[name]);
    return read;
  };
}

const all = (reader, names) => Object.fromEntries(names.split(" ").map((name) => [name, reader]));
const listOf = (reader, most) => (value) => asList(value, most).map(reader);
const entriesOf = (reader, most) => (value) =>
  Object.entries(Array.isArray(value) ? {} : asRecord(value))
    .slice(0, most)
    .map(([key, each]) => [asText(key), reader(each)]);

function tableChange(value) {
  const [from, blocks] = asList(value, 2);
  const isBlock = (block) => Number.isInteger(block) && block >= 0 && block < LARGEST_POOL;
  return { from: Math.floor(asCount(from)), blocks: asList(blocks, LONGEST_TABLE).filter(isBlock) };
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
