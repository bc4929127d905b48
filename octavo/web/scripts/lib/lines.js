// Reads a stream of bytes as lines of text, and parses JSON without throwing.

export async function* readLines(stream) {
  const reader = stream.pipeThrough(new TextDecoderStream()).getReader();
  let begun = "";
  try {
    for (let part; !(part = await reader.read()).done; ) {
      const lines = part.value.split("\n");
      lines[0] = begun + lines[0];
      begun = lines.pop();
      yield* lines;
    }
  } finally {
    reader.cancel().catch(() => {}); // it rejects if the stream failed, which `read` has thrown
  }
}

export function parseOrNull(json) {
  try {
    return JSON.parse(json);
  } catch {
    return null;
  }
}
