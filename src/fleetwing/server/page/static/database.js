// The page's IndexedDB database. Its version is the format's, so the browser itself keeps this page from opening
// what a newer one wrote.

export const FORMAT_VERSION = 1;

const STORES = { chats: { keyPath: "id" }, messages: {}, drafts: {}, settings: {} };

const FAULTS = {
  VersionError: "The chats in this browser are from a newer Fleetwing, and are left as they are.",
  QuotaExceededError: "The browser's storage is full. Delete some chats to make room.",
};

export const resultOf = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

let connection = null;

async function connect() {
  const request = indexedDB.open("fleetwing", FORMAT_VERSION);
  request.onupgradeneeded = () => {
    for (const [name, options] of Object.entries(STORES)) request.result.createObjectStore(name, options);
  };
  const database = await resultOf(request);
  database.onclose = database.onversionchange = () => {
    database.close(); // or a newer page would wait for this tab
    connection = null;
  };
  return database;
}

/** Runs `work` on the stores in one transaction, and resolves to its result once that has committed. */
export async function transact(mode, work) {
  let transaction;
  try {
    transaction = (await (connection ??= connect())).transaction(Object.keys(STORES), mode);
    const committed = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    const stores = Object.fromEntries(Object.keys(STORES).map((name) => [name, transaction.objectStore(name)]));
    const working = (async () => work(stores))().catch((error) => {
      if (!transaction.error) transaction.abort();
      throw error;
    });
    return (await Promise.all([working, committed]))[0];
  } catch (error) {
    if (!transaction) connection = null;
    const fault = FAULTS[(transaction?.error ?? error)?.name];
    throw new Error(fault ?? "The browser does not let this page store anything.", { cause: error });
  }
}
