// The draft of a form: a JSON tree with what the user has entered, at any depth of a JSON Schema.
//
// A draft's `variant` is the index of its union member, `OMITTED` or `UNTYPED`. By that member's kind it has `text`, `fields`, `items` or
// `entries`. Text is converted only by `readDraft`, so a number is sent with the digits that the form shows.

import { parseJson } from "./api.js";
import { isContainer } from "./format.js";

export const OMITTED = -1;
/** For a stored value that its schema does not describe, such as encoded bytes. It is shown as JSON. */
export const UNTYPED = -2;
const NUMBER_PATTERN = /^-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?$/i;
const DATE = String.raw`\d{4}-\d\d-\d\d`;
const TIME = String.raw`\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[-+]\d\d:?\d\d)?`;
/** Pydantic reads a bare number in these formats as a Unix time or as seconds, so the form checks them itself. */
export const TEXT_FORMATS = {
  date: { pattern: DATE, example: "2030-01-31" },
  "date-time": { pattern: `${DATE}[T ]${TIME}`, example: "2030-01-31T09:00:00Z" },
  time: { pattern: TIME, example: "09:00" },
  duration: { pattern: "-?P.+", example: "PT1H30M" },
};

export const formatTitle = (name, schema) => schema.title ?? name.slice(0, 1).toUpperCase() + name.slice(1).replaceAll("_", " ");
export const isRequired = (schema, name) => schema.required?.includes(name) ?? false;
export const getItemSchema = (schema, index) => schema.prefixItems?.[index] ?? schema.items ?? {};
export const getEntrySchema = (schema) => (isContainer(schema.additionalProperties) ? schema.additionalProperties : {});
const isDecimalPair = (first, second) => first?.type === "number" && second?.type === "string" && (second.pattern || !second.format);

export const getVariant = (variants, index) => (index === UNTYPED ? { kind: "json" } : variants[index]);

function getKind(schema) {
  if (schema.enum || schema.type === "boolean") return "choice";
  if (schema.type === "object") return schema.properties ? "object" : "map";
  return ["string", "integer", "number", "decimal", "array", "null"].includes(schema.type) ? schema.type : "json";
}

/** Return the members of a union, or else `schema` alone, each with `$ref` resolved and with a `kind`. */
export function listVariants(schema, definitions) {
  if (schema.$ref) return listVariants(definitions[schema.$ref.split("/").pop()], definitions);
  const members = schema.anyOf ?? schema.oneOf;
  if (!members) {
    const choices = "const" in schema ? [schema.const] : schema.enum;
    return [{ ...schema, kind: getKind({ ...schema, enum: choices }), choices: choices ?? [true, false] }];
  }
  return members.flatMap((member, index) => {
    if (isDecimalPair(members[index - 1], member)) return [];
    return listVariants(isDecimalPair(member, members[index + 1]) ? { type: "decimal" } : member, definitions);
  });
}

function matchesVariant(variant, value, definitions) {
  const text = JSON.stringify(value);
  switch (variant.kind) {
    case "choice": return variant.choices.some((choice) => JSON.stringify(choice) === text);
    case "null": return value === null;
    case "string": return typeof value === "string";
    case "integer": return /^-?\d+$/.test(text);
    case "number": return NUMBER_PATTERN.test(text) || /^"(NaN|-?Infinity)"$/.test(text);
    case "decimal": return NUMBER_PATTERN.test(text) || typeof value === "string";
    case "array": return Array.isArray(value);
    case "map": return isContainer(value) && !Array.isArray(value);
    case "object":
      return isContainer(value) && !Array.isArray(value) && (variant.required ?? []).every((name) => name in value) &&
        Object.entries(variant.properties).every(([name, schema]) =>
          !(name in value) || listVariants(schema, definitions).some((member) => matchesVariant(member, value[name], definitions)));
    default: return true;
  }
}

/** Return the draft of the member `index` of `variants`, which shows `value` unless that is undefined. */
export function createVariantDraft(variants, index, definitions, value) {
  const variant = getVariant(variants, index);
  const draft = { variant: index };
  if (variant.kind === "object") {
    draft.fields = Object.fromEntries(Object.entries(variant.properties).map(([name, schema]) => {
      const hasValue = isContainer(value) && Object.hasOwn(value, name);
      // A field with a `default_factory` has no default in the schema. It is omitted until the user sets it.
      if (!hasValue && !isRequired(variant, name) && !("default" in schema)) return [name, { variant: OMITTED }];
      const fieldDraft = createDraft(schema, definitions, hasValue ? value[name] : schema.default);
      return [name, hasValue || !("default" in schema) ? fieldDraft : { ...fieldDraft, defaultState: JSON.stringify(fieldDraft) }];
    }));
    draft.entries = Object.entries(value ?? {}).filter(([name]) => !Object.hasOwn(variant.properties, name))
      .map(([key, item]) => ({ key, draft: createDraft(getEntrySchema(variant), definitions, item) }));
  } else if (variant.kind === "map") {
    draft.entries = Object.entries(value ?? {}).map(([key, item]) => ({ key, draft: createDraft(getEntrySchema(variant), definitions, item) }));
  } else if (variant.kind === "array") {
    const items = value ?? Array.from({ length: variant.prefixItems?.length ?? 0 });
    draft.items = items.map((item, itemIndex) => createDraft(getItemSchema(variant, itemIndex), definitions, item));
  } else if (value === undefined) {
    draft.text = variant.kind === "choice" && variant.choices.length === 1 ? JSON.stringify(variant.choices[0]) : "";
  } else {
    const isVerbatim = typeof value === "string" && !["choice", "json"].includes(variant.kind);
    draft.text = isVerbatim ? value : JSON.stringify(value, null, variant.kind === "json" ? 2 : 0);
    draft.initialText = draft.text;
  }
  return draft;
}

/** Return the draft that shows `value` or, if that is undefined, nothing. */
export function createDraft(schema, definitions, value) {
  const variants = listVariants(schema, definitions);
  // Without a value, an optional model starts as None, which also ends the recursion of a recursive type.
  const initialValue = value === undefined && variants.some(({ kind }) => kind === "null") ? null : value;
  if (initialValue === undefined) return createVariantDraft(variants, 0, definitions);
  const variant = variants.find((member) => matchesVariant(member, initialValue, definitions)) ??
    variants.find((member) => member.kind === "object" && matchesVariant({ ...member, properties: {} }, initialValue, definitions));
  return createVariantDraft(variants, variant ? variants.indexOf(variant) : UNTYPED, definitions, initialValue);
}

function readText(variant, { text, initialText }, title, isMandatory) {
  const reject = (expectation) => {
    throw new Error(`${title} ${expectation}.`);
  };
  const trimmedText = text.trim();
  if (variant.kind === "string") {
    const format = TEXT_FORMATS[variant.format];
    if (format && !new RegExp(`^(${format.pattern})$`).test(text)) reject(`must have the form ${format.example}`);
    return isMandatory && !text && initialText !== "" ? reject("is required") : text;
  }
  if (!trimmedText) reject("needs a value");
  if (variant.kind === "integer" && !/^-?(0|[1-9]\d*)$/.test(trimmedText)) reject("must be an integer, such as 42");
  if (variant.kind === "number" || variant.kind === "decimal") {
    if (/^(NaN|-?Infinity)$/.test(trimmedText)) return trimmedText;
    if (!NUMBER_PATTERN.test(trimmedText)) reject("must be a number, such as 0.5");
  }
  try {
    return parseJson(trimmedText);
  } catch {
    return reject('must be JSON, such as "text", 1 or {"a": 1}');
  }
}

/** Return the value that `draft` shows, or undefined to omit it. Throws an `Error` that names `title` for invalid text. */
export function readDraft(schema, definitions, draft, title, isMandatory = true) {
  const { defaultState, ...state } = draft;
  // An unchanged default is omitted, so that the handler also sees the field as unset. A constant may be a discriminator.
  const variant = getVariant(listVariants(schema, definitions), draft.variant);
  if (!variant || (defaultState === JSON.stringify(state) && !("const" in variant))) return undefined;
  const buildTitle = (name) => (title ? `${title} / ${name}` : name);
  if (variant.kind === "null") return null;
  if (variant.kind === "array") {
    return draft.items.map((item, index) => readDraft(getItemSchema(variant, index), definitions, item, `${title} ${index + 1}`));
  }
  if (!draft.entries) return readText(variant, draft, title, isMandatory);
  const entries = [
    ...Object.entries(variant.properties ?? {}).map(([name, fieldSchema]) =>
      [name, readDraft(fieldSchema, definitions, draft.fields[name], buildTitle(formatTitle(name, fieldSchema)), isRequired(variant, name))]),
    ...draft.entries.map(({ key, draft: entry }) => [key, readDraft(getEntrySchema(variant), definitions, entry, buildTitle(key), false)]),
  ];
  if (new Set(entries.map(([key]) => key)).size < entries.length) throw new Error(`${title || "The message"} has a duplicate key.`);
  return Object.fromEntries(entries);
}
