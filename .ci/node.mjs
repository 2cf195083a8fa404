// Runs the `main` of a module built for wasm32-unknown-unknown, which has no output or clock of its own.
import { readFileSync } from "node:fs";

const host = {
  print: (start, length) => console.log(Buffer.from(exports.memory.buffer, start >>> 0, length).toString()),
  milliseconds: () => performance.now(),
};
const { exports } = new WebAssembly.Instance(new WebAssembly.Module(readFileSync(process.argv[2])), { host });

// A panic is a trap, and only its stack says which test it was in.
Error.stackTraceLimit = 100;
process.exitCode = exports.main(0, 0);
