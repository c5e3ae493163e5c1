// Calls normserve through types that are generated from its OpenAPI document. With a server running, in this folder:
//
//   npm install
//   npx openapi-typescript http://127.0.0.1:8000/openapi.json -o normserve.d.ts
//   npx tsc && node dist/example.js

import createClient from "openapi-fetch";

import type { paths } from "./normserve.js";

const client = createClient<paths>({ baseUrl: process.argv[2] ?? "http://127.0.0.1:8000" });

// Run a batch norm once. Without `epsilon`, or with a misspelt activation, this would not compile.
const once = await client.POST("/v1/operators/batch_normalization/run", {
  body: { input: [[[1, 2, 3], [4, 6, 8]]], mean: [2, 6], var: [1, 4], epsilon: 0, activation: "relu" },
});
if (once.error) throw new Error(once.error.detail);
console.log(once.data.device, JSON.stringify(once.data.outputs.output.data));

// Store the weights as a plan, and then send only the input.
const plan = await client.POST("/v1/operators/batch_normalization/configure", {
  body: { name: "bn1", input: { shape: [-1, 2, 3] }, mean: [2, 6], var: [1, 4], epsilon: 1e-5 },
});
if (plan.error) throw new Error(plan.error.detail);

const run = await client.POST("/v1/plans/{id}/run", {
  params: { path: { id: plan.data.id } },
  body: { input: once.data.outputs.output },
});
if (run.error) throw new Error(run.error.detail);
console.log(plan.data.id, run.data.outputs.output.shape.join(" x "));
