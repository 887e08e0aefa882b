// Keeps chats in this browser. Each turn is a record, so two tabs cannot overwrite each other's.

import { root } from "./api.js";
import { showError } from "./dom.js";

const STORES = ["chats", "turns", "draft"];

function settled(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

const opening = indexedDB.open(`${root} chats`);
opening.onupgradeneeded = () => STORES.forEach((name) => opening.result.createObjectStore(name));
const database = settled(opening);

function report(error) {
  showError(Error(`This browser could not keep the chat: ${error.message}`));
}

async function inStore(name, action) {
  try {
    const transaction = (await database).transaction(name, "readwrite");
    transaction.onabort = () => report(transaction.error);
    return await settled(action(transaction.objectStore(name)));
  } catch (error) {
    report(error);
  }
}

const turnsOf = (chat) => IDBKeyRange.bound([chat, 0], [chat, Infinity]);

export const loadChats = async () => (await inStore("chats", (store) => store.getAll())) ?? [];
export const loadTurns = async (chat) => (await inStore("turns", (store) => store.getAll(turnsOf(chat)))) ?? [];
export const loadImages = async () => (await inStore("draft", (store) => store.get("images"))) ?? [];
export const saveImages = (images) => inStore("draft", (store) => store.put(images, "images"));
export const saveChat = (chat) => inStore("chats", (store) => store.put(chat, chat.id));
export const saveTurn = (chat, turn) => inStore("turns", (store) => store.put(turn, [chat, turn.time]));

export async function deleteChat(chat) {
  await inStore("turns", (store) => store.delete(turnsOf(chat)));
  await inStore("chats", (store) => store.delete(chat));
}

// Small texts are written at once, so that a reload right after typing keeps them.
export const recall = (name, storage = localStorage) => JSON.parse(storage.getItem(`${root} ${name}`));
export const remember = (name, value, storage = localStorage) => storage.setItem(`${root} ${name}`, JSON.stringify(value));
