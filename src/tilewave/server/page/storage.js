// Chats, in the browser's IndexedDB, since images would soon fill its localStorage.

const VERSION = 1;

const opening = indexedDB.open("tilewave", VERSION);
opening.onupgradeneeded = () => opening.result.createObjectStore("chats", { keyPath: "id" });
const database = new Promise((resolve, reject) => {
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = () => reject(opening.error);
});

async function transact(mode, work) {
  const transaction = (await database).transaction("chats", mode);
  const request = work(transaction.objectStore("chats"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

export function newId() {
  return crypto.getRandomValues(new Uint32Array(3)).join("-");
}

export function all() {
  return transact("readonly", (chats) => chats.getAll());
}

export function remove(chat) {
  return transact("readwrite", (chats) => chats.delete(chat.id));
}

/** If another tab has changed the chat meanwhile, this becomes a second one, so that neither is lost. */
export function save(chat) {
  return transact("readwrite", (chats) => {
    const request = chats.get(chat.id);
    request.onsuccess = () => {
      if (request.result && request.result.revision !== chat.revision) chat.id = newId();
      chats.put(Object.assign(chat, { revision: newId(), time: Date.now() }));
    };
    return request;
  });
}
