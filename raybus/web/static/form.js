// Forms that are generated from a JSON Schema. They render a stored draft (see form_model.js), and each edit changes that draft.

import { h } from "./dom.js";
import {
  createDraft, createVariantDraft, formatTitle, getEntrySchema, getItemSchema, getVariant, isRequired, listVariants, OMITTED, readDraft,
  TEXT_FORMATS, UNTYPED,
} from "./form_model.js";
import { formatValue } from "./format.js";
import { readStored, requestRender, writeStored } from "./state.js";

const MAX_RADIO_BUTTONS = 4;
const KIND_LABELS = {
  null: "None", string: "Text", integer: "Integer", number: "Number", decimal: "Decimal", array: "List", map: "Map", choice: "Choice",
  json: "JSON",
};
/** By form key: whether it `isSending`, and its latest `error`. */
const submissions = new Map();

const formatChoice = (choice) => (choice === true ? "Yes" : choice === false ? "No" : choice === null ? "None" : formatValue(choice));
const renderLinkButton = (text, label, onclick) => h("button.link-button", { type: "button", "aria-label": label, onclick }, text);

function submitOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}

function renderChoices(form, variant, draft, label) {
  const choices = variant.choices.map((choice) => ({ text: JSON.stringify(choice), title: formatChoice(choice) }));
  if (choices.length > MAX_RADIO_BUTTONS) {
    return h("select", { "aria-label": label, value: draft.text, onchange: form.bind((event) => (draft.text = event.target.value)) },
      !draft.text && h("option", { value: "" }), choices.map(({ text, title }) => h("option", { value: text }, title)));
  }
  return h("div.choices", { role: "radiogroup", "aria-label": label }, choices.map(({ text, title }) =>
    h("label", h("input", { type: "radio", name: label, checked: draft.text === text, onchange: form.bind(() => (draft.text = text)) }), title)));
}

function renderTextInput(form, variant, draft, label) {
  const isMultiline = variant.kind === "json" || (variant.kind === "string" && !TEXT_FORMATS[variant.format]);
  return h(isMultiline ? "textarea" : "input", {
    "aria-label": label, rows: isMultiline && 1, class: variant.kind === "json" && "code", value: draft.text,
    placeholder: variant.kind === "string" ? TEXT_FORMATS[variant.format]?.example ?? variant.format : KIND_LABELS[variant.kind],
    title: isMultiline && "Shift+Enter adds a line.", onkeydown: isMultiline ? submitOnEnter : null,
    oninput: form.bind((event) => (draft.text = event.target.value)),
  });
}

function renderItems(form, variant, { items }, label) {
  const addItem = () => items.push(createDraft(getItemSchema(variant, items.length), form.definitions));
  return h("div.fields",
    items.map((item, index) => renderField(form, getItemSchema(variant, index), item, {
      title: `Item ${index + 1}`, label: `${label} ${index + 1}`, onRemove: !variant.prefixItems && (() => items.splice(index, 1)),
    })),
    !variant.prefixItems && renderLinkButton(items.length ? "Add an item" : "Empty. Add an item", `Add to ${label}`, form.bind(addItem)));
}

function renderMembers(form, variant, { fields, entries }, label) {
  const buildLabel = (name) => (label ? `${label} / ${name}` : name);
  const addEntry = () => entries.push({ key: "", draft: createDraft(getEntrySchema(variant), form.definitions) });
  return h("div.fields",
    Object.entries(variant.properties ?? {}).map(([name, schema]) => renderField(form, schema, fields[name], {
      title: formatTitle(name, schema), label: buildLabel(formatTitle(name, schema)),
      canOmit: !isRequired(variant, name) && !("default" in schema),
    })),
    entries.map((entry, index) => renderField(form, getEntrySchema(variant), entry.draft, {
      title: h("input", {
        "aria-label": buildLabel(`Key ${index + 1}`), placeholder: "Key", value: entry.key,
        oninput: form.bind((event) => (entry.key = event.target.value)),
      }),
      label: buildLabel(`Value ${index + 1}`), onRemove: () => entries.splice(index, 1),
    })),
    variant.kind === "map" &&
      renderLinkButton(entries.length ? "Add an entry" : "Empty. Add an entry", `Add to ${label || "the message"}`, form.bind(addEntry)));
}

function renderControl(form, variant, draft, label) {
  if (!variant || variant.kind === "null") return null;
  const render = draft.entries ? renderMembers : draft.items ? renderItems : variant.kind === "choice" ? renderChoices : renderTextInput;
  return render(form, variant, draft, label);
}

/** Render a field with its caption. A select there chooses between union members, None and, with `canOmit`, the app's default. */
function renderField(form, schema, draft, { title, label, canOmit, onRemove }) {
  const variants = listVariants(schema, form.definitions);
  function selectVariant(event) {
    const index = Number(event.target.value);
    Object.keys(draft).forEach((name) => delete draft[name]);
    Object.assign(draft, index === OMITTED ? { variant: OMITTED } : createVariantDraft(variants, index, form.definitions));
  }
  const variantSelect = (canOmit || variants.length > 1) &&
    h("select.variant", { "aria-label": `Type of ${label}`, value: String(draft.variant), onchange: form.bind(selectVariant) },
      canOmit && h("option", { value: String(OMITTED) }, "The app's default"),
      draft.variant === UNTYPED && h("option", { value: String(UNTYPED) }, "JSON"),
      variants.map((variant, index) => h("option", { value: String(index) }, KIND_LABELS[variant.kind] ?? variant.title ?? "Object")));
  return h("div.field",
    h("span", title, variantSelect, onRemove && renderLinkButton("Remove", `Remove ${label}`, form.bind(onRemove))),
    renderControl(form, getVariant(variants, draft.variant), draft, label), schema.description && h("small", schema.description));
}

/** Return whether the user has entered anything in the form `key`. */
export const hasDraft = (key) => readStored("form " + key) !== undefined;

/**
 * Render the form `key` for a message on one of `topics`, which starts as `getInitialValue(topic)`.
 * `options` maps the name of each further field to its `title`, and its `type` and `initialValue` if it has them.
 * `sendMessage({topic, payload, options, idempotencyKey})` gets the same key until the content changes. The form shows its error.
 */
export function renderMessageForm({ key, topics, schemas, getInitialValue, options = {}, submitLabel, sendMessage }) {
  const state = readStored("form " + key) ?? { drafts: {}, options: {} };
  const topic = topics.includes(state.topic) ? state.topic : topics[0];
  const schema = Object.hasOwn(schemas, topic) ? schemas[topic] : { type: "object" };
  const definitions = schema.$defs ?? {};
  const draftKey = JSON.stringify([topic, schema]); // A deploy can change the schema.
  const draft = (state.drafts[draftKey] ??= createDraft(schema, definitions, getInitialValue?.(topic)));
  const optionValues = Object.fromEntries(Object.entries(options).map(([name, option]) => [name, state.options[name] ?? option.initialValue]));
  const submission = submissions.get(key) ?? {};
  const bind = (edit) => (event) => {
    edit(event);
    submissions.delete(key);
    writeStored("form " + key, state, { shouldRender: true });
  };

  async function onsubmit(event) {
    event.preventDefault();
    if (submissions.get(key)?.isSending) return;
    submissions.set(key, { isSending: true });
    try {
      const message = { topic, payload: readDraft(schema, definitions, draft, ""), options: optionValues };
      if (state.sentContent !== JSON.stringify(message)) {
        state.sentContent = JSON.stringify(message);
        state.idempotencyKey = [...crypto.getRandomValues(new Uint32Array(3))].map((part) => part.toString(16).padStart(8, "0")).join("");
      }
      writeStored("form " + key, state, { shouldRender: true });
      await sendMessage({ ...message, idempotencyKey: state.idempotencyKey });
      submissions.delete(key);
      writeStored("form " + key, undefined);
    } catch (error) {
      submissions.set(key, { error: error.message });
      requestRender();
    }
  }

  function renderOption([name, { title, type }]) {
    const property = type === "checkbox" ? "checked" : "value";
    const input = h("input", { type, [property]: optionValues[name] ?? "", oninput: bind((event) => (state.options[name] = event.target[property])) });
    return type === "checkbox" ? h("label.checkbox", input, title) : h("label.field", h("span", title, h("small", "optional")), input);
  }

  const topicSelect = h("select", { "aria-label": "Topic", value: topic, onchange: bind((event) => (state.topic = event.target.value)) },
    topics.map((name) => h("option", { value: name }, name)));
  return h("form.fields", { onsubmit, "data-key": key },
    topics.length > 1 && h("div.field", h("span", "Topic"), topicSelect),
    renderControl({ definitions, bind }, getVariant(listVariants(schema, definitions), draft.variant), draft, ""),
    Object.keys(options).length > 0 && h("div.options", Object.entries(options).map(renderOption)),
    h("p.error", { role: "alert" }, submission.error), h("button.button.primary", { disabled: submission.isSending }, submitLabel));
}
