// Drives `sbx mcp` with the official TypeScript client, and prints what it saw as JSON.
//
// Usage: drive.mjs auto|legacy. The client holds each result against its tool's output schema.

import { Client } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

const client = new Client(
  { name: "drive", version: "1" },
  { capabilities: { elicitation: { form: {} } }, versionNegotiation: { mode: process.argv[2] } },
);
const seen = { questions: [] };
client.setRequestHandler("elicitation/create", ({ params }) => {
  seen.questions.push(params.message);
  return params.message.includes("refused")
    ? { action: "decline" }
    : { action: "accept", content: { decision: "allow" } };
});

async function call(name, args) {
  const result = await client.callTool({ name, arguments: args });
  return result.isError ? { error: result.content[0].text } : result.structuredContent;
}

await client.connect(new StdioClientTransport({ command: "sbx", args: ["mcp", "--approval", "ask"], env: process.env }));
seen.version = client.getNegotiatedProtocolVersion();
seen.tools = (await client.listTools()).tools.map((tool) => tool.name);
seen.command = await call("run_command", { command: "echo hello" });
seen.allowed = await call("run_command", { command: "touch allowed" });
seen.refused = await call("run_command", { command: "touch refused" });
const { session_id } = await call("open_shell", { shell: "bash", args: ["greet.sh"] });
await call("shell_expect", { session_id, pattern: "Name: " });
await call("shell_write", { session_id, input: "Ada\n" });
seen.prompt = await call("shell_expect", { session_id, pattern: "Hello, (\\w+)!" });
seen.found = await call("search_files", { pattern: "Hello" });
const image = (await client.callTool({ name: "read_file", arguments: { path: ".dot.png" } })).content[1];
seen.image = [image.mimeType, image.data];
seen.unknown = await call("no_such_tool", {}).catch((error) => error.code);
await client.close();
console.log(JSON.stringify(seen));
