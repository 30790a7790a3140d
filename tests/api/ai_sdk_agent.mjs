// Two tool turns and an answer with the Vercel AI SDK at its defaults. Prints what each step gave.
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [baseURL, name] = process.argv.slice(2);
const provider = createOpenAI({ baseURL, apiKey: "none" });
const request = {
  model: provider("served"),
  prompt: "Hi",
  tools: { [name]: tool({ inputSchema: z.object({ path: z.string() }), execute: () => "Buy milk." }) },
  stopWhen: stepCountIs(5),
  prepareStep: ({ stepNumber }) => (stepNumber < 2 ? {} : { toolChoice: "none" }),
  maxRetries: 0,
};
const stateless = { ...request, providerOptions: { openai: { store: false } } };
const runs = {
  whole: () => generateText(request),
  streamed: () => streamText(request),
  stateless: () => streamText(stateless),
};
const found = {};
for (const [way, run] of Object.entries(runs)) {
  found[way] = (await (await run()).steps).map((step) => ({
    reasoning: step.reasoningText,
    text: step.text,
    calls: step.toolCalls.map((call) => call.input),
    tokens: step.usage.inputTokens,
  }));
}
console.log(JSON.stringify(found));
