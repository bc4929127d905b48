// Coerces untrusted JSON values to a known type and size. A wrong type gives an empty value.

export const asCount = (value) => (typeof value === "number" && value > 0 ? Math.min(value, 1e12) : 0);
export const asText = (value, max = 200) => (typeof value === "string" ? value.slice(0, max) : "");
export const asList = (value, max) => (Array.isArray(value) ? value.slice(0, max) : []);
export const asRecord = (value) => (value && typeof value === "object" ? value : {});
