// The docs page is Swagger UI. This script gives it forms for request bodies, shows reports, and offers an example plan.
"use strict";

const JSON_TYPE = "application/json";
const FORM_TYPE = "multipart/form-data";
const HTML_TYPE = "text/html";
const NPY_TYPE = "application/x-npy";
// Swagger UI colours every token of a reply, which freezes the tab for seconds past this size.
const MAX_SHOWN_BYTES = 128 * 1024;
const MAX_LINE_LENGTH = 100;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function button(label, onclick) {
  return element("button", {className: "btn btn-sm", onclick}, label);
}

function notify(text, ...buttons) {
  const notice = document.getElementById("notice");
  notice.replaceChildren(text, ...buttons, button("Close", () => notice.hidden = true));
  notice.hidden = false;
}

// ---- Changes to the OpenAPI document that only Swagger UI needs

function adaptOperation(operation) {
  for (const {schema} of operation.parameters ?? []) {
    if (schema.items) schema.items.examples = [""]; // Otherwise a new item starts as the word "string".
  }
  for (const reply of Object.values(operation.responses)) {
    for (const [type, content] of Object.entries(reply.content ?? {})) {
      if (!type.endsWith("json")) content.example ??= [FORM_TYPE, HTML_TYPE].includes(type) ? "(the report as a page)" : "(a file to download)";
    }
    // Swagger UI asks for the first type that is listed, so the one that suits a browser goes first.
    if (reply.content?.[NPY_TYPE]) {
      reply.content = {"*/*": reply.content[JSON_TYPE], ...reply.content};
      reply.description += "\n\n`*/*` asks for the request's own format: JSON for JSON, and a file for a file.";
    } else if (reply.content?.[FORM_TYPE]) {
      reply.content = {[FORM_TYPE]: reply.content[FORM_TYPE], ...reply.content};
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

function jsonPlugin({React}) {
  const reformat = text => /^[[{]\n/.test(text) ? formatJson(JSON.parse(text)) : text;
  return {wrapComponents: {HighlightCode: Original => props => React.createElement(Original, props, reformat(props.children))}};
}

// ---- Request bodies. Swagger UI keeps a copy of each form's values, and that copy drifts from what the form shows.
// These forms are plain HTML inputs, which outlive a closed route and are read when Execute is pressed.

const WHOLE_BODY = "the body"; // the name of the only field of a body that is not a form
const OTHER_FILES = "other files"; // the name of the field whose files are each sent under their own name
const forms = new Map(); // the fields of each form that has been shown, by route and content type

function makeInput(name, schema) {
  const label = {ariaLabel: name};
  if (schema.format === "binary") return element("input", {...label, type: "file"});
  if (schema.contentMediaType === JSON_TYPE) {
    const value = formatJson(JSON.parse(schema.examples[0]));
    return element("textarea", {...label, className: "body-param__text", spellcheck: false, value});
  }
  const choices = schema.type === "boolean" ? [false, true] : schema.enum;
  if (!choices) return element("input", {...label, type: "text", placeholder: schema.default ?? ""});
  const options = ("default" in schema ? choices : ["", ...choices]).map(choice => new Option(choice, choice, false, choice === schema.default));
  return element("select", label, ...options);
}

// An input, or for an array a list of inputs that can grow. A file that was chosen can be removed again.
function makeControl(name, schema) {
  const makeRow = () => {
    const input = makeInput(name, schema.items ?? schema);
    const row = element("div", {}, input);
    if (schema.items || input.type === "file") row.append(button("Remove", () => schema.items ? row.remove() : input.value = ""));
    return row;
  };
  const control = element("div", {className: "control"}, makeRow());
  if (schema.items) control.append(button("Add", event => event.target.before(makeRow())));
  return control;
}

function makeFields(type, {schema, example}) {
  const whole = type === JSON_TYPE ? {contentMediaType: type, examples: [JSON.stringify(example ?? {})]} : {format: "binary"};
  const {properties, required = []} = type === FORM_TYPE ? schema : {properties: {[WHOLE_BODY]: whole}, required: [WHOLE_BODY]};
  const others = type === FORM_TYPE && schema.additionalProperties;
  if (others) properties[OTHER_FILES] = {items: others, description: others.description};
  return Object.entries(properties).map(
    ([name, field]) => ({name, schema: field, required: required.includes(name), control: makeControl(name, field)}),
  );
}

// Returns the body that the fields show, or throws an error that tells the user why it cannot be sent.
async function readFields(fields) {
  const body = {};
  for (const {name, schema, required, control} of fields) {
    const inputs = [...control.querySelectorAll("input, select, textarea")].filter(input => input.value.trim());
    for (const input of inputs.filter(input => input.files)) {
      // A browser refuses to read a file that changed after it was chosen, and would report that as a network error.
      const file = input.files[0];
      await (file.size ? file.slice(0, 1) : file).arrayBuffer().catch(() => {
        input.value = "";
        throw new Error(`${file.name} has changed on disk since you chose it. Choose it again`);
      });
    }
    const values = inputs.map(input => input.files?.[0] ?? input.value);
    if (name === OTHER_FILES) {
      for (const file of values) {
        if (Object.hasOwn(body, file.name)) throw new Error(`two parts of the form are named ${file.name}`);
        body[file.name] = file;
      }
    } else if (values.length) body[name] = schema.items ? values : values[0];
    else if (required) throw new Error(`${name} is required${schema.format === "binary" ? ", so choose a file" : ""}`);
  }
  return body[WHOLE_BODY] ?? body;
}

function formsPlugin({React}) {
  const h = React.createElement;
  const show = ({control}) => h("div", {ref: node => node && node.firstChild !== control && node.replaceChildren(control)});

  function RequestBody(props) {
    const {requestBody, contentType: type, specPath, getComponent} = props;
    const [, redraw] = React.useReducer(count => count + 1, 0);
    const content = requestBody.getIn(["content", type]);
    if (!content) return null;
    const key = `${specPath.get(1)} ${specPath.get(2)} ${type}`;
    if (!forms.has(key)) forms.set(key, makeFields(type, content.toJS()));
    const fields = forms.get(key);
    const row = field => h(
      "tr", {key: field.name, "data-property-name": field.name},
      h("td", {className: "parameters-col_name"}, h("div", {className: `parameter__name ${field.required ? "required" : ""}`}, field.name)),
      h("td", {className: "parameters-col_description"}, h(getComponent("Markdown", true), {source: field.schema.description}), show(field)),
    );
    return h(
      "div", null,
      type === FORM_TYPE ? h("table", null, h("tbody", null, fields.map(row)))
        : type === JSON_TYPE ? h(getComponent("modelExample"), {...props, schema: content.get("schema"), example: show(fields[0])})
        : show(fields[0]),
      h("button", {className: "btn btn-sm", onClick: () => redraw(forms.delete(key))}, "Reset"),
    );
  }

  function Execute({path, method, operation, disabled, onExecute, specActions, specSelectors, oas3Actions, oas3Selectors}) {
    async function onClick() {
      const pathMethod = [path, method];
      const fields = forms.get(`${path} ${method} ${oas3Selectors.requestContentType(path, method)}`);
      specActions.clearResponse(path, method); // An earlier answer must not pass for the answer to this request.
      specActions.validateParams(pathMethod);
      if (!specSelectors.validateBeforeExecute(pathMethod)) return;
      try {
        if (fields) oas3Actions.setRequestBodyValue({value: await readFields(fields), pathMethod});
      } catch (error) {
        return notify(`Nothing was sent: ${error.message}.`);
      }
      onExecute();
      specActions.execute({operation, path, method});
    }
    return h("button", {className: "btn execute opblock-control__btn", disabled, onClick}, "Execute");
  }

  return {
    components: {RequestBody, execute: Execute, TryItOutButton: () => null},
    wrapComponents: {
      // Swagger UI selects the first content type whenever a route is opened. Keep the one that was chosen before.
      contentType: Original => props => {
        const isShown = React.useRef(false);
        React.useEffect(() => void (isShown.current = true), []);
        return h(Original, {...props, onChange: type => props.onChange(isShown.current ? type : props.value || type)});
      },
    },
  };
}

// ---- The report of fold, inspect, repair or check, with a link to each file that came with it

function reportPlugin({React}) {
  const h = React.createElement;

  function Report({content, contentType}) {
    const [shown, setShown] = React.useState();
    React.useEffect(() => {
      const files = contentType.startsWith(HTML_TYPE)
        ? Promise.resolve([new File([content], "report.html", {type: HTML_TYPE})])
        : new Response(content, {headers: {"Content-Type": contentType}}).formData().then(form => [...form.values()]);
      const ready = files.then(async all => ({
        page: await all[0].text(),
        links: all.reverse().map(file => ({download: file.name, href: URL.createObjectURL(file)})),
      }));
      ready.then(setShown);
      return () => ready.then(({links}) => links.forEach(link => URL.revokeObjectURL(link.href)));
    }, [content]);
    const onLoad = ({target: frame}) => {
      frame.style.height = `${frame.contentDocument.documentElement.offsetHeight + 2}px`;
      frame.parentElement.scrollIntoView({block: "nearest"});
    };
    // The sandbox allows no script. The frame shares this page's origin only so that its height can be read.
    return shown && h(
      "div", {className: "report"},
      shown.links.map(link => h("a", {...link, key: link.href, className: "btn"}, `Download ${link.download}`)),
      h("iframe", {title: "Report", sandbox: "allow-same-origin", srcDoc: shown.page, onLoad}),
    );
  }

  return {wrapComponents: {responseBody: Original => props => h(isReport(props.contentType) ? Report : Original, props)}};
}

function isReport(contentType) {
  return [FORM_TYPE, HTML_TYPE].includes(contentType?.split(";")[0]);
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

// The first run of the example plan creates it, so that a newcomer's first request works. A request that only reads never
// does. If this browser has seen the plan before, it was deleted on purpose, and is not created again without asking.
async function ensureExamplePlan(request) {
  if (EXAMPLE_URL.test(request.url) && request.method === "POST" && !localStorage.getItem(EXAMPLE_SEEN)) {
    await configureExamplePlan(request.headers.Authorization);
  }
}

function followExamplePlan(reply, authorization) {
  if (reply.ok && (EXAMPLE_URL.test(reply.url) || reply.body?.id === "example")) {
    localStorage.setItem(EXAMPLE_SEEN, "yes");
  } else if (reply.status === 404 && EXAMPLE_URL.test(reply.url)) {
    const run = async () => {
      document.getElementById("notice").hidden = true;
      const made = await configureExamplePlan(authorization);
      if (!made.ok) notify((await made.json()).detail);
    };
    notify("There is no plan named example.", button("Configure the example plan", run));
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
  if (typeof reply.text === "string" && reply.text.length > MAX_SHOWN_BYTES && !isReport(reply.headers["content-type"])) {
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
    plugins: [jsonPlugin, formsPlugin, reportPlugin, quickResolverPlugin],
    requestInterceptor: beforeRequest,
    responseInterceptor: afterReply,
  });
}

start();
