import { chosenTheme } from "./theme.js";

document.documentElement.classList.toggle("dark-mode", chosenTheme() === "dark");

/** Swagger UI lays a JSON reply out by parsing it into doubles, which rounds 64-bit integers. So it is handed text. */
function layOut(text) {
  const keepDigits = (_, value, { source }) => (typeof value === "number" ? JSON.rawJSON(source) : value);
  try {
    return JSON.stringify(JSON.parse(text, keepDigits), null, 2);
  } catch {
    return text; // it is no JSON, or the browser cannot give a number's source
  }
}

const exactReplies = () => ({
  wrapComponents: {
    responseBody:
      (Original, { React }) =>
      (props) => {
        const isJson = /json/i.test(props.contentType) && typeof props.content === "string";
        return React.createElement(
          Original,
          isJson ? { ...props, content: layOut(props.content), contentType: "text/plain" } : props,
        );
      },
  },
});

/** The bounds of 64-bit types would be shown rounded too, in schemas and in the examples made from them. */
const exactBounds = (key, value) =>
  /(min|max)imum$/i.test(key) && Math.abs(value) > Number.MAX_SAFE_INTEGER ? undefined : value;

fetch("openapi.json")
  .then((reply) => reply.text())
  .then((text) =>
    SwaggerUIBundle({
      spec: JSON.parse(text, exactBounds),
      dom_id: "#api",
      validatorUrl: null,
      defaultModelsExpandDepth: 0,
      plugins: [exactReplies],
    }),
  );
