// The docs page is Swagger UI. This script fixes its handling of files, and creates the plan that the examples use.
"use strict";

const JSON_TYPE = "application/json";
const FORM_TYPE = "multipart/form-data";
const NPY_TYPE = "application/x-npy";
// Swagger UI colours every token of a reply, which freezes the tab for seconds past this size.
const MAX_SHOWN_BYTES = 128 * 1024;
const MAX_LINE_LENGTH = 100;

// ---- Notices

function notify(text, action) {
  const notice = document.getElementById("notice");
  const button = (label, onClick) => Object.assign(document.createElement("button"), {
    textContent: label,
    onclick: () => {
      notice.hidden = true;
      onClick?.();
    },
  });
  const buttons = action ? [button(action.label, action.run)] : [];
  notice.replaceChildren(Object.assign(document.createElement("span"), {textContent: text}), ...buttons, button("Close"));
  notice.hidden = false;
}

// ---- Changes to the OpenAPI document that only Swagger UI needs

function adaptFormField(field) {
  if (field.contentMediaType === JSON_TYPE) {
    // Swagger UI gives an object a multi-line editor, but gives a string only one line.
    return {type: "object", description: field.description, examples: field.examples?.map(text => JSON.parse(text))};
  }
  // Without an example, Swagger UI invents a value such as "string" or 0, and sends it.
  if (field.type === "array") {
    const shown = field.items?.format === "binary" ? [""] : field.default ?? []; // show one file input from the start
    return {...field, examples: [shown], items: adaptFormField(field.items ?? {})};
  }
  return {...field, examples: [field.default ?? ""]};
}

function adaptOperation(operation) {
  const form = operation.requestBody?.content[FORM_TYPE]?.schema;
  for (const [name, field] of Object.entries(form?.properties ?? {})) {
    form.properties[name] = adaptFormField(field);
  }
  for (const reply of Object.values(operation.responses)) {
    for (const [type, content] of Object.entries(reply.content ?? {})) {
      if (content.schema?.format === "binary" || !content.schema) {
        content.example = "(a file to download)";
      }
    }
    // Swagger UI always asks for the first type listed, which would turn an uploaded file into a JSON reply.
    if (reply.content?.[NPY_TYPE]) {
      reply.content = {"*/*": reply.content[JSON_TYPE], ...reply.content};
      reply.description = "`*/*` asks for the request's own format: JSON for JSON, and a file for a file.\n\n" + reply.description;
    }
  }
}

// ---- JSON as people write it. Swagger UI gives each number a line of its own, which hides a tensor's shape.

function formatJson(value, indent = "") {
  // JSON escapes line breaks inside strings, so these replacements cannot change a value.
  const line = JSON.stringify(value, null, 1).replace(/,\n */g, ", ").replace(/\n */g, "");
  const isArray = Array.isArray(value);
  const isNested = item => item !== null && typeof item === "object";
  if (!isNested(value) || (isArray && !value.some(isNested)) || (indent && line.length <= MAX_LINE_LENGTH)) return line;
  const inner = indent + "  ";
  const lines = Object.entries(value).map(
    ([key, item]) => inner + (isArray ? "" : `${JSON.stringify(key)}: `) + formatJson(item, inner),
  );
  return lines.length ? `${line[0]}\n${lines.join(",\n")}\n${indent}${line.at(-1)}` : line;
}

function reformat(text) {
  return /^[[{]\n/.test(text) ? formatJson(JSON.parse(text)) : text;
}

function jsonPlugin({React}) {
  return {
    afterLoad({fn}) {
      const sample = fn.getSampleSchema;
      fn.getSampleSchema = (schema, ...rest) => {
        const value = sample(schema, ...rest);
        return typeof value === "string" ? reformat(value) : schema?.type === "object" ? formatJson(value) : value;
      };
    },
    wrapComponents: {
      HighlightCode: Original => props => React.createElement(Original, props, reformat(props.children)),
    },
  };
}

// ---- Request bodies: make sure that the page sends exactly what it shows

function requestBodyPlugin({React}) {
  const resets = new Map();
  const drafts = new Map(); // the text of each JSON editor, kept while another content type is chosen

  return {
    components: {
      ParameterIncludeEmpty: () => null, // a field that is left empty is not sent
    },
    wrapComponents: {
      // A script cannot clear a file input through React, so a new key makes React replace it with an empty one.
      RequestBody: (Original, system) => props => {
        const pathMethod = props.specPath.slice(1, 3).toArray();
        React.useEffect(() => () => {
          // The inputs are gone, so the files that were chosen in them must go too.
          if (typeof system.oas3Selectors.requestBodyValue(...pathMethod) !== "string") {
            system.oas3Actions.setRequestBodyValue({value: undefined, pathMethod});
          }
        }, []);
        return React.createElement(Original, {...props, key: `${props.contentType} ${resets.get(String(pathMethod))}`});
      },
      parameters: (Original, system) => props => React.createElement(Original, {
        ...props,
        onResetClick: pathMethod => {
          resets.set(String(pathMethod), (resets.get(String(pathMethod)) ?? 0) + 1);
          system.oas3Actions.setRequestBodyValue({value: undefined, pathMethod});
        },
      }),
      Button: Original => props => React.createElement(
        Original, props, props.className?.includes("json-schema-form-item-add") ? "Add" : props.children,
      ),
      // The forms are always editable, so only Reset is shown, without Swagger UI's "Try it out" and Cancel.
      TryItOutButton: () => props => props.hasUserEditedBody && React.createElement(
        "div", {className: "try-out"},
        React.createElement("button", {className: "btn try-out__btn reset", onClick: props.onResetClick}, "Reset"),
      ),
    },
    statePlugins: {
      oas3: {
        wrapActions: {
          // Swagger UI keeps one body for all content types. Keep a separate draft for each type.
          setRequestContentType: (original, system) => ({value: type, pathMethod}) => {
            const before = system.oas3Selectors.requestContentType(...pathMethod);
            if (before && before !== type) {
              const body = system.oas3Selectors.requestBodyValue(...pathMethod);
              drafts.set(`${pathMethod} ${before}`, typeof body === "string" ? body : undefined);
              system.oas3Actions.setRequestBodyValue({value: drafts.get(`${pathMethod} ${type}`), pathMethod});
            }
            return original({value: type, pathMethod});
          },
          // Swagger UI does not send a request that lacks a required field, and does not say why. Tell the user.
          setRequestBodyValidateError: (original, system) => refusal => {
            const missing = refusal.validationErrors.missingRequiredKeys;
            const type = system.oas3Selectors.requestContentType(refusal.path, refusal.method);
            const body = system.specSelectors.specJson().getIn(["paths", refusal.path, refusal.method, "requestBody"]);
            const names = missing.length ? missing : body.getIn(["content", type, "schema", "required"])?.toArray();
            const need = names ? `${names.join(" and ")} is required` : type === JSON_TYPE ? "the body is empty" : "choose a file";
            notify(`Nothing was sent: ${need}.`);
            return original(refusal);
          },
        },
      },
    },
  };
}

// ---- The example plan

const EXAMPLE_URL = /\/(plans|models)\/example([/?]|$)/;
const EXAMPLE_ROUTE = "/v1/operators/batch_normalization/configure";
const EXAMPLE_SEEN = `normserve saw the example plan at ${location.pathname}`;

async function configureExamplePlan(authorization) {
  const example = ui.specSelectors.specJson().getIn(["paths", EXAMPLE_ROUTE, "post", "requestBody", "content", JSON_TYPE, "example"]);
  const headers = {"Content-Type": JSON_TYPE, ...(authorization && {Authorization: authorization})};
  const reply = await fetch("." + EXAMPLE_ROUTE, {method: "POST", headers, body: JSON.stringify(example)});
  if (reply.status === 201) {
    notify("There was no plan named example, so this page configured one from the example of batch_normalization's configure.");
  }
  return reply;
}

// Create the example plan on first use, so that a newcomer's first request works. If this browser has seen the plan
// before, a missing plan was deleted on purpose, and is not created again without asking.
async function ensureExamplePlan(request) {
  if (EXAMPLE_URL.test(request.url) && request.method !== "DELETE" && !localStorage.getItem(EXAMPLE_SEEN)) {
    await configureExamplePlan(request.headers.Authorization);
  }
}

function followExamplePlan(reply, authorization) {
  if (reply.ok && (EXAMPLE_URL.test(reply.url) || reply.body?.id === "example")) {
    localStorage.setItem(EXAMPLE_SEEN, "yes");
  } else if (reply.status === 404 && EXAMPLE_URL.test(reply.url)) {
    const run = async () => {
      const made = await configureExamplePlan(authorization);
      if (!made.ok) notify((await made.json()).detail);
    };
    notify("There is no plan named example.", {label: "Configure the example plan", run});
  }
}

// ---- Requests and replies

let lastAuthorization;

async function beforeRequest(request) {
  document.getElementById("notice").hidden = true;
  lastAuthorization = request.headers.Authorization;
  await ensureExamplePlan(request);
  return request;
}

function afterReply(reply) {
  followExamplePlan(reply, lastAuthorization);
  if (typeof reply.text === "string" && reply.text.length > MAX_SHOWN_BYTES) {
    const extension = reply.headers["content-type"]?.includes("json") ? "json" : "txt";
    reply.headers["content-disposition"] = `attachment; filename="reply.${extension}"`;
    reply.body = reply.obj = undefined;
    notify("The reply is too long to show. Use its link, Download file.");
  }
  return reply;
}

// ---- Links to a route or a section, such as #/plans/post_v1_plans_id_run, open it on this page

function followLink(event) {
  const link = event.target.closest(".renderedMarkdown a[href*='#/']");
  if (!link) return;
  event.preventDefault();
  const [tag, operation] = link.getAttribute("href").split("#/")[1].split("/");
  ui.layoutActions.show(["operations-tag", tag], true);
  if (operation) ui.layoutActions.show(["operations", tag, operation], true);
  const id = operation ? `operations-${tag}-${operation}` : `operations-tag-${tag}`;
  requestAnimationFrame(() => document.getElementById(id)?.scrollIntoView());
}

// Swagger UI's resolver for OpenAPI 3.1 walks the whole document each time that a route is opened. Our document has
// only plain references, which the faster resolver for 3.0 can also follow.
function quickResolverPlugin({fn: {resolveSubtree}}) {
  return {fn: {resolveSubtree: (spec, ...rest) => resolveSubtree({...spec, openapi: "3.0.3"}, ...rest)}};
}

async function start() {
  const spec = await (await fetch("openapi.json")).json();
  Object.values(spec.paths).flatMap(Object.values).forEach(adaptOperation);
  spec.servers = [{url: new URL(".", document.baseURI).href.replace(/\/$/, "")}]; // keeps a proxy's prefix
  document.addEventListener("click", followLink);
  window.ui = SwaggerUIBundle({
    spec,
    dom_id: "#page",
    deepLinking: true,
    tryItOutEnabled: true,
    defaultModelsExpandDepth: 0,
    validatorUrl: null,
    plugins: [jsonPlugin, requestBodyPlugin, quickResolverPlugin],
    requestInterceptor: beforeRequest,
    responseInterceptor: afterReply,
  });
}

start();
