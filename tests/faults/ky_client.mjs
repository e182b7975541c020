// Usage: node ky_client.mjs URL NAME...
import ky from "ky";

const [url, ...names] = process.argv.slice(2);
const api = ky.create({ timeout: 40_000, retry: { methods: ["post"], limit: 8, backoffLimit: 50 } });

const numbers = [];
for (const name of names) {
  const headers = { "Idempotency-Key": crypto.randomUUID() };
  numbers.push((await api.post(`${url}/${name}`, { headers }).json()).data.number);
}
console.log(JSON.stringify(numbers));
