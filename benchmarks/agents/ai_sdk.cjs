// A small agent on Vercel's AI SDK, with default settings. Its arguments are a base URL, a model and a task.
const fs = require("node:fs");
const { createOpenAI } = require("@ai-sdk/openai");
const { generateText, stepCountIs, tool } = require("ai");
const { z } = require("zod");

const [baseURL, model, prompt] = process.argv.slice(2);
const tools = {
  read_file: tool({
    description: "Gives the text of a file.",
    inputSchema: z.object({ path: z.string() }),
    execute: ({ path }) => fs.readFileSync(path, "utf8"),
  }),
  edit_file: tool({
    description: "Replaces some text in a file.",
    inputSchema: z.object({ path: z.string(), before: z.string(), after: z.string() }),
    execute: ({ path, before, after }) => {
      fs.writeFileSync(path, fs.readFileSync(path, "utf8").replace(before, after));
      return "Edited.";
    },
  }),
};
generateText({ model: createOpenAI({ baseURL })(model), tools, prompt, stopWhen: stepCountIs(5) }).then(
  (result) => console.log(result.text),
);
