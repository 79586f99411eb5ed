// node perfetto_rpc.js FOLDER: passes standard input to Perfetto's trace processor, and writes its
// replies to standard output. FOLDER has the processor as its web UI ships it, built for a worker.

const fs = require("fs");
const path = require("path");
const vm = require("vm");

const read = (name) => fs.readFileSync(path.join(process.argv[2], path.basename(name)));

// The bundle loads its WebAssembly with a synchronous request, which this answers from FOLDER.
class XMLHttpRequest {
  open(method, name) {
    this.response = read(name);
  }
  send() {}
}

const worker = {
  WorkerGlobalScope: class {},
  location: { href: "engine_bundle.js" },
  console: new console.Console(process.stderr),
  ...{ XMLHttpRequest, Uint8Array, TextDecoder, URL, crypto, performance, setTimeout, clearTimeout },
};
worker.self = worker;
vm.runInNewContext(read("engine_bundle.js").toString(), worker);

// It finishes starting in a promise.
setTimeout(() => {
  const port = { postMessage: (bytes) => process.stdout.write(bytes) };
  worker.onmessage({ data: port });
  port.onmessage({ data: new Uint8Array(fs.readFileSync(0)) });
});
